import { describeSmallMatrix } from './matrix.mjs';

describeSmallMatrix('hip');
