import pytest

from oxe_loader.images import kernel as kernels


@pytest.fixture
def use_kernel(monkeypatch):
    def use(name):
        monkeypatch.setenv("OXE_LOADER_KERNEL", name)
        kernels.kernel_name.cache_clear()

    yield use
    kernels.kernel_name.cache_clear()


@pytest.fixture(params=kernels.kernel_names())
def kernel(request, use_kernel):
    use_kernel(request.param)
    return request.param


@pytest.fixture(params=kernels.kernel_names()[1:])
def native_kernel(request, use_kernel):
    use_kernel(request.param)
    return request.param
