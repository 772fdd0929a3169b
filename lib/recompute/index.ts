export { checkpoint } from './checkpoint';
