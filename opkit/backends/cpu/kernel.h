// Put after a kernel's source, with OK_KERNEL naming it. The compiler itself says what the
// parameters are, so typedefs and template arguments need no parser of ours.

namespace ok::entry {

struct Parameter { int kind, size, lanes, is_pointer, is_const; };  // read by parameters.py
struct Signature { int count; Parameter parameters[128]; };

template <class Type> constexpr Parameter described(int is_pointer, int is_const) {
  if constexpr (__is_same(Type, void)) return {'v', 1, 1, is_pointer, is_const};
  else {
    int kind = 's';
    if constexpr (__is_same(Type, bool)) kind = 'b';
    else if constexpr (__is_same(Type, bfloat16)) kind = 'g';
    else if constexpr (__is_same(Type, float16)) kind = 'f';
    else if constexpr (!__is_class(Type) && !__is_union(Type) && !__is_enum(Type)) {
      kind = !is_integer<Type> ? 'f' : Type(-1) < 0 ? 'i' : 'u';
    }
    return {kind, sizeof(Type), 1, is_pointer, is_const};
  }
}
template <class Type> constexpr Parameter of = described<Type>(0, 0);
template <class Type> constexpr Parameter of<Type*> = described<Type>(1, 0);
template <class Type> constexpr Parameter of<const Type*> = described<Type>(1, 1);

template <class... Types> constexpr Signature describe(void (*)(Range, Types...)) {
  return {sizeof...(Types), {of<Types>...}};
}

// A parameter has a pair of fields: a buffer's slot and its offset in bytes, -1 and a value, or -2
// and how far after the pair a tuple's numbers lie.
template <class Type> OK_INLINE Type argument(const int64* pair, const int64* words) {
  const int64 base = pair[0] >= 0 ? words[pair[0]] : pair[0] == -1 ? 0 : int64(pair);
  const int64 word = base + pair[1];
  Type value;
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}

template <class... Types>
OK_INLINE void call(void (*kernel)(Range, Types...), const int64* fields, const int64* words,
                    Range items) {
  struct Call {  // braces evaluate from left to right, as the parentheses of a call need not
    Call(decltype(kernel) function, Range items, Types... values) { function(items, values...); }
  };
  Call{kernel, items, argument<Types>((fields += 2) - 2, words)...};
}

}  // namespace ok::entry

OK_EXPORT const void* opkit_signature() {
  static constexpr auto signature = ok::entry::describe(OK_KERNEL);
  return &signature;
}
OK_EXPORT void opkit_task(const ok::int64* fields, const ok::int64* words, ok::Range items) {
  ok::entry::call(OK_KERNEL, fields, words, items);
}
