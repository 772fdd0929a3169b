/** A setting that these examples do not implement would give wrong logits, so it is refused. */
export function expectOneOf(name, value, supported) {
  if (supported.includes(value)) return value;
  throw new Error(`config.json: ${name} must be ${supported.join(' or ')}, but got ${value}`);
}
