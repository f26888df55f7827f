/** Calls `extra` after the object's own method of this name. */
export function after(object, method, extra) {
  const own = object[method];
  object[method] = function (...args) {
    const result = own?.apply(this, args);
    extra(...args);
    return result;
  };
}
