// Exit status: 0 when the kernel ran and every value is right.
#include <cstdio>
#include <cuda_runtime.h>

__global__ void saxpy(int count, float factor, float *values) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) values[index] = factor * values[index] + index;
}

static bool failed(cudaError_t status) {
    if (status != cudaSuccess) std::printf("CUDA error: %s\n", cudaGetErrorString(status));
    return status != cudaSuccess;
}

int main() {
    const int count = 4096;
    static float host[count];
    int gpus = 0;
    if (failed(cudaGetDeviceCount(&gpus))) return 1;
    for (int gpu = 0; gpu < gpus; gpu++) {
        float *values;
        for (int index = 0; index < count; index++) host[index] = index % 7;
        if (failed(cudaSetDevice(gpu)) || failed(cudaMalloc(&values, sizeof host))) return 1;
        if (failed(cudaMemcpy(values, host, sizeof host, cudaMemcpyHostToDevice))) return 1;
        saxpy<<<count / 256, 256>>>(count, 3, values);
        if (failed(cudaGetLastError())) return 1;
        if (failed(cudaMemcpy(host, values, sizeof host, cudaMemcpyDeviceToHost))) return 1;
        for (int index = 0; index < count; index++) {
            if (host[index] != 3 * (index % 7) + index) {
                std::printf("GPU %d: value %d is wrong\n", gpu, index);
                return 2;
            }
        }
    }
    return gpus ? 0 : 1;
}
