export { info, type Info } from './info';
