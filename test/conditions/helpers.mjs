// Helpers in a file of their own. The tests find a misuse's line by the comment on it.
export const near = (q, k) => q.eq(k) || k.eq(0); // near
export const isSame = (a, b) => a === b; // isSame
export const pick = (condition, a, b) => (condition ? a : b); // pick
export const isLarge = (x) => x.gt(10);
export const biased = (x, bias) => (bias ? x.add(bias) : x);
export const maybeLarge = (x, wanted) => (wanted ? x.gt(10) : null);

export class Window {
  #size = 2;

  holds(q, k) {
    return q.sub(k).lt(this.#size);
  }

  isDiagonal(q, k) {
    return q === k; // isDiagonal
  }

  score(s, b, h, q, k) {
    return this.isDiagonal(q, k) ? s.add(1) : s;
  }
}
