float sum_on_device(const float* x, int count);
