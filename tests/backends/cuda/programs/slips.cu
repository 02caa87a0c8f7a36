// Each case is a mistake. The first argument picks one, and a comment marks the line to be named.
#define CASE(name) if (!strcmp(argv[1], #name))

__global__ void add_one(const float* x, float* y, int shift) {
  float a = x[threadIdx.x + shift];  // overrun symbol_given host_pointer freed unwritten managed_overrun
  y[threadIdx.x] = a + 1;  // race
}

__global__ void apply(float (*function)(float), float* x) { *x = function(*x); }

__device__ float table[8];
__constant__ const int primes[] = {2, 3, 5};
__managed__ int counts[2];
__global__ void count() { counts[1]++, printf(" "); }

int deeper(volatile int* above) {
  volatile int here[64] = {*above};
  return deeper(here) + here[1];
}

int main(int argc, char** argv) {
  float *d_x, *d_y, *managed, *pinned, one_value, *host = (float*)calloc(8, sizeof(float));
  cudaMalloc((void**)&d_x, 32);  // made
  cudaMalloc(&d_y, 32), cudaMemset(d_x, 0, 32);
  cudaMallocManaged(&managed, 32);
  cudaMallocHost(&pinned, 32);
  cudaStream_t one, apart;
  cudaStreamCreate(&one), cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking);
  cudaEvent_t event;
  cudaEventCreate(&event);
  auto fill = [&](cudaStream_t stream) { add_one<<<1, 8, 0, stream>>>(d_x, managed, 0); };
  auto copy = [](float* to, float* from, cudaStream_t stream) {
    cudaMemcpyAsync(to, from, 32, cudaMemcpyDefault, stream);
  };
  puts("started");
  CASE(overrun) add_one<<<1, 8>>>(d_x, d_y, 1);
  CASE(managed_overrun) add_one<<<1, 8>>>(managed, d_y, 1);
  CASE(host_pointer) add_one<<<1, 8>>>(host, d_y, 0);
  CASE(freed) cudaFree(d_x), add_one<<<1, 8>>>(d_x, d_y, 0);
  CASE(unwritten) add_one<<<1, 8>>>(d_y, d_x, 0);
  CASE(race) add_one<<<1, 7>>>(d_x, d_x, 1);
  CASE(host_read) printf("%f", d_x[2]);  // host_read
  CASE(host_memcpy) memcpy(host, d_x, 8);  // host_memcpy
  CASE(host_freed) cudaFree(managed), managed[1] = 0;  // host_freed
  CASE(long_copy) cudaMemcpy(host, d_x + 1, 32, cudaMemcpyDeviceToHost);  // long_copy
  CASE(short_host) cudaMemcpy(malloc(8), d_x, 32, cudaMemcpyDefault);  // short_host
  CASE(direction) cudaMemcpy(host, d_x, 32, cudaMemcpyHostToDevice);  // direction
  CASE(double_free) cudaFree(d_x), cudaFree(d_x);  // double_free
  CASE(wrong_free) cudaFreeHost(d_x);  // wrong_free
  CASE(plain_free) free(d_x);  // plain_free
  CASE(deleted) delete[] pinned;  // deleted
  CASE(symbol_copy) cudaMemcpy(table, host, 32, cudaMemcpyHostToDevice);  // symbol_copy
  CASE(symbol_given) add_one<<<1, 8>>>(table, d_y, 0);
  CASE(symbol_read) *host = table[argc];  // symbol_read
  CASE(const_read) return primes[argc] - 5;
  CASE(null) *(float*)argv[argc] = 1;  // null
  CASE(recursion) deeper(&argc);
  CASE(abort) abort();  // abort
  CASE(bad_source) cudaMemcpy(d_x, (void*)8, 32, cudaMemcpyDefault);  // bad_source
  CASE(unchecked) add_one<<<1, 2048>>>(d_x, d_y, 0);  // unchecked
  CASE(several) for (int i = 0; i < 2; i++) {
    add_one<<<1, 9>>>(d_x, d_y, 0);
    cudaMemset(d_y, 0, 33);  // several
  }
  CASE(early_read) fill(0), *host = managed[7];  // early_read
  CASE(early_memcpy) fill(0), memcpy(host, managed, 32);  // early_memcpy
  CASE(early_variable) count<<<1, 1>>>(), *host = counts[1];  // early_variable
  CASE(early_result) copy(pinned, d_x, one), *host = *pinned;  // early_result
  CASE(early_reuse) copy(d_x, pinned, one), *pinned = 1;  // early_reuse
  CASE(other_stream) fill(apart), cudaStreamSynchronize(0), *host = *managed;  // other_stream
  CASE(old_event) {
    cudaEventRecord(event), fill(0), cudaEventSynchronize(event);
    *host = *managed;  // old_event
  }
  CASE(untimely) {
    fill(0), cudaEventRecord(event);
    cudaEventElapsedTime(host, event, event);  // untimely
  }
  CASE(lost_output) return count<<<1, 1>>>(), 0;
  CASE(skipped) {
    add_one<<<1, 7>>>(d_x, d_y, 0), cudaMemcpy(host, d_y, 32, cudaMemcpyDefault);
    cudaMemcpy(&one_value, d_y + 7, 4, cudaMemcpyDefault);
    *managed = host[6];
    *managed = host[7];  // skipped
    *managed = one_value;  // skipped_alone
  }
  CASE(waits) {  // no mistake: each way to wait, and what needs no waiting
    auto again = [&](cudaStream_t stream) { *host = *managed, *managed = 0, fill(stream); };
    again(one), cudaStreamSynchronize(one);
    again(one), cudaMemcpy(host, d_x, 4, cudaMemcpyDefault);
    again(0), copy(d_y, d_x, one), cudaStreamSynchronize(one);
    again(apart), copy(host, d_x, apart);
    again(apart), cudaEventRecord(event, apart), cudaEventQuery(event);
    again(apart), cudaEventRecord(event, apart), cudaStreamWaitEvent(one, event), cudaStreamQuery(one);
    again(one), cudaMemset(pinned, 0, 4);
    again(apart), *host = *(volatile float*)managed;
    again(one), copy(d_y, pinned, one), *host = *pinned;
    cudaDeviceSynchronize(), add_one<<<1, 2>>>(managed + 4, managed + 1, 0), *managed = managed[3];
  }
  CASE(function) apply<<<1, 1>>>(nullptr, d_x);
  CASE(endless) for (fflush(stdout);;) {}
  CASE(leak) d_x = nullptr;
  cudaFree(d_x), cudaFree(d_y), cudaFree(managed), cudaFreeHost(pinned);
}
