{
  'variables': {
    # NaN and infinities keep their meaning. These only let loops with sqrt or a choice vectorise.
    'shared_flags': [
      '-std=c++17', '-O3', '-Wall', '-Wextra', '-fexceptions',
      '-fvisibility=hidden', '-fvisibility-inlines-hidden',
      '-ffp-contract=fast', '-fno-math-errno', '-fno-trapping-math',
    ],
    # native/cpu/instruction_set.cc checks for the same features before it picks either.
    'avx2_flags': ['-mavx2', '-mfma', '-mf16c'],
    'avx512_flags': [
      '-mavx2', '-mfma', '-mf16c', '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl',
      '-mprefer-vector-width=512',
    ],
  },
  'target_defaults': {
    'include_dirs': ['native'],
    'cflags_cc!': ['-fno-exceptions', '-fno-rtti'],
    'cflags_cc': ['<@(shared_flags)'],
    'xcode_settings': {
      'GCC_ENABLE_CPP_EXCEPTIONS': 'YES',
      'GCC_ENABLE_CPP_RTTI': 'YES',
      'MACOSX_DEPLOYMENT_TARGET': '11.0',
      'OTHER_CPLUSPLUSFLAGS': ['<@(shared_flags)'],
    },
  },
  'targets': [
    {
      'target_name': 'flashtrace',
      'includes': ['native/sources.json'],
      'sources': [
        'native/cpu/allocator.cc',
        'native/cpu/context.cc',
        'native/cpu/device.cc',
        'native/cpu/host.cc',
        'native/cpu/instruction_set.cc',
        'native/cpu/kernels.cc',
        'native/cpu/thread_pool.cc',
      ],
      'include_dirs': ['<!(node -p "require(\'node-addon-api\').include_dir")'],
      'defines': ['NAPI_CPP_EXCEPTIONS', 'NAPI_VERSION=8', 'FT_ISA=baseline'],
      'conditions': [
        ['target_arch=="x64"', {'dependencies': ['kernels_avx2', 'kernels_avx512']}],
      ],
    },
  ],
  'conditions': [
    ['target_arch=="x64"', {
      'targets': [
        {
          'target_name': 'kernels_avx2',
          'type': 'static_library',
          'sources': ['native/cpu/kernels.cc'],
          'defines': ['FT_ISA=avx2'],
          'cflags_cc': ['<@(avx2_flags)'],
          'xcode_settings': {'OTHER_CPLUSPLUSFLAGS': ['<@(avx2_flags)']},
        },
        {
          'target_name': 'kernels_avx512',
          'type': 'static_library',
          'sources': ['native/cpu/kernels.cc'],
          'defines': ['FT_ISA=avx512'],
          'cflags_cc': ['<@(avx512_flags)'],
          'xcode_settings': {'OTHER_CPLUSPLUSFLAGS': ['<@(avx512_flags)']},
        },
      ],
    }],
  ],
}
