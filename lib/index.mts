// `import` gets the very instance that `require` does.
import * as flashtrace from './index.js';

export * from './index.js';
export default flashtrace;
