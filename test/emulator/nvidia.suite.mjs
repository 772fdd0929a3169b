import { describeSmallMatrix } from './matrix.mjs';

describeSmallMatrix('cuda');
