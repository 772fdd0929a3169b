import js from '@eslint/js';
import globals from 'globals';
import tseslint from 'typescript-eslint';

// A folder of lib/ imports only from those before it.
const LAYERS = [
  'backend',
  'core',
  'conditions',
  'ir',
  'ops',
  'compile',
  'recompute',
  'attention',
  'nn',
  'optim',
  'distributed',
  'io',
  'custom',
  'opcheck',
  'profiler',
  'info',
  'cli',
];

// `flashtrace/models` stands on the core's exports, and the core knows nothing of it.
const PUBLIC_ONLY = 'lib/models may use only what `flashtrace` exports.';
const FOR_MODELS = { regex: '^@huggingface/|^hyparquet|/models(/|$)' };
const restrict = (files, ...patterns) => ({
  files: [files],
  rules: { 'no-restricted-imports': ['error', { patterns }] },
});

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
  LAYERS.slice(0, -1).map((layer, i) =>
    restrict(
      `lib/${layer}/**`,
      { group: LAYERS.slice(i + 1).map((later) => `../${later}/*`) },
      FOR_MODELS,
    ),
  ),
  restrict('lib/*.{ts,mts}', FOR_MODELS),
  restrict('lib/models/*', { regex: '^\\.\\./.', message: PUBLIC_ONLY }),
  restrict('lib/models/*/*', { regex: '^\\.\\./\\.\\./.', message: PUBLIC_ONLY }),
);
