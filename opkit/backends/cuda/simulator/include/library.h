// The little of the C++ library that NVRTC has built in.

#ifndef OPKIT_WHOLE_PROGRAM  // which has all of it
namespace std {
template <class T> class initializer_list {
  const T* first = nullptr;
  size_t count = 0;

 public:
  OPKIT_INLINE constexpr const T* begin() const { return first; }
  OPKIT_INLINE constexpr const T* end() const { return first + count; }
  OPKIT_INLINE constexpr size_t size() const { return count; }
};
template <class T> OPKIT_INLINE constexpr __remove_reference_t(T)&& move(T&& value) {
  return static_cast<__remove_reference_t(T)&&>(value);
}
template <class T> OPKIT_INLINE constexpr T&& forward(__remove_reference_t(T)& value) {
  return static_cast<T&&>(value);
}
template <class T> OPKIT_INLINE constexpr T&& forward(__remove_reference_t(T)&& value) {
  return static_cast<T&&>(value);
}
}  // namespace std
#endif

OPKIT_INLINE void* operator new(size_t, void* place) noexcept { return place; }
OPKIT_INLINE void* operator new[](size_t, void* place) noexcept { return place; }
