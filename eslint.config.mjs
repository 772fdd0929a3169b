import js from '@eslint/js';
import globals from 'globals';
import tseslint from 'typescript-eslint';
import { layers } from './scripts/support/layers.mjs';

// `import 'flashtrace'` loads none of the packages that only models need.
const FOR_MODELS = { regex: '^@huggingface/|^hyparquet' };

// Refuses a tensor as a condition, as docs/conditions.md advises. The rule has no option to allow
// `false | Tensor`, which derivatives are written with, so those reports are dropped.
const CONDITIONS = {
  rules: {
    '@typescript-eslint/strict-boolean-expressions': [
      'error',
      {
        allowAny: true,
        allowNullableBoolean: true,
        allowNullableEnum: true,
        allowNullableNumber: true,
        allowNullableString: true,
      },
    ],
  },
  processor: {
    meta: { name: 'mixed-conditions' },
    supportsAutofix: true,
    preprocess: (text) => [text],
    postprocess: ([found]) => found.filter(({ messageId }) => messageId !== 'conditionErrorOther'),
  },
};

export default tseslint.config(
  { ignores: ['build*/', 'dist/', '.*/'] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  { files: ['test/**'], languageOptions: { globals: globals.mocha } },
  {
    files: ['lib/**/*.{ts,mts}'],
    extends: [tseslint.configs.recommendedTypeChecked, CONDITIONS],
    languageOptions: {
      parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname },
    },
    // A public class's method must declare each argument that it is passed.
    rules: { '@typescript-eslint/no-unused-vars': ['error', { argsIgnorePattern: '^_' }] },
  },
  {
    files: ['lib/**/*.{ts,mts}'],
    plugins: { flashtrace: { rules: { layers } } },
    rules: { 'flashtrace/layers': 'error' },
  },
  {
    files: ['lib/**/*.{ts,mts}'],
    ignores: ['lib/{models,serve,cli}/**'],
    rules: { 'no-restricted-imports': ['error', { patterns: [FOR_MODELS] }] },
  },
);
