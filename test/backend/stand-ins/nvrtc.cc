// An NVRTC that has only a version, 13.MINOR.
extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = MINOR, 0; }
void nvrtcCompileProgram() {}
void nvrtcCreateProgram() {}
void nvrtcDestroyProgram() {}
void nvrtcGetCUBIN() {}
void nvrtcGetCUBINSize() {}
void nvrtcGetErrorString() {}
void nvrtcGetProgramLog() {}
void nvrtcGetProgramLogSize() {}
}
