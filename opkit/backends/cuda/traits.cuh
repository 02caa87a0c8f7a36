// The type traits that kernels use. It follows prelude.cuh for a source that uses one of them.

namespace std {
template <class opkit_T, opkit_T opkit_value> struct integral_constant {
  static constexpr opkit_T value = opkit_value;
  __device__ constexpr operator opkit_T() const { return opkit_value; }
};
template <bool opkit_value> using bool_constant = integral_constant<bool, opkit_value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <class, class> struct is_same : false_type {};
template <class opkit_T> struct is_same<opkit_T, opkit_T> : true_type {};
template <class opkit_A, class opkit_B> constexpr bool is_same_v = is_same<opkit_A, opkit_B>::value;

template <bool, class opkit_A, class> struct conditional { using type = opkit_A; };
template <class opkit_A, class opkit_B> struct conditional<false, opkit_A, opkit_B> {
  using type = opkit_B;
};
template <bool opkit_if, class opkit_A, class opkit_B>
using conditional_t = typename conditional<opkit_if, opkit_A, opkit_B>::type;

template <bool, class = void> struct enable_if {};
template <class opkit_T> struct enable_if<true, opkit_T> { using type = opkit_T; };
template <bool opkit_if, class opkit_T = void>
using enable_if_t = typename enable_if<opkit_if, opkit_T>::type;
}  // namespace std
