export { opcheck, type OpcheckOptions } from './opcheck';
