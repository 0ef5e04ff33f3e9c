// As much of CUDA as the kernels use. It includes nothing, because NVRTC has no headers either.
#define __global__
#define __device__
#define __shared__ static  // blocks run one after another

struct Index { unsigned x; };

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
float sqrtf(float), fabsf(float), powf(float, float), expf(float), logf(float), tanhf(float);
double sqrt(double), fabs(double), pow(double, double), exp(double), log(double), tanh(double);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
