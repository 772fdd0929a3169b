import assert from 'node:assert/strict';
import * as ft from 'flashtrace';

/** For `assert.throws` and `assert.rejects`: a FlashtraceError with this code and message. */
export function failure(code, pattern = /./) {
  return (error) => {
    assert.ok(error instanceof ft.FlashtraceError, error.stack);
    assert.equal(error.code, code, error.message);
    assert.match(error.message, pattern);
    return true;
  };
}

export function assertFails(fn, code, pattern) {
  assert.throws(fn, failure(code, pattern));
}
