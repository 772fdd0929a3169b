// `import` gets the very instance that `require` does.
export * from './index.js';
