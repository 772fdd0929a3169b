import { describeMatrix } from '../support/attention-matrix.mjs';

// A file for each dtype, so that `--parallel` can run them side by side.
describeMatrix('float32');
