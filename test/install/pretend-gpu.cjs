// Preloaded, it makes a machine seem to have NVIDIA's driver.
const fs = require('node:fs');

const { existsSync } = fs;
fs.existsSync = (path) => path === '/dev/nvidiactl' || existsSync(path);
require('node:module').syncBuiltinESMExports();
