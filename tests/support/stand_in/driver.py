"""The CUDA driver calls that mgym makes, over host memory. Work is queued until a synchronize, as on a GPU."""

import ctypes

pending = []
capturing = []


def enqueue(work):
    """Add work to the graph that is being captured, or else to the stream."""
    (capturing[-1] if capturing else pending).append(work)


class Driver:
    """Answers each call cuName with the method _cuName, after checking the number of arguments."""

    compute_capability = (9, 0)

    def __init__(self, real):
        self._real = real
        self._memory = {}

    def __getattr__(self, name):
        member = getattr(self._real, name)
        if not name.startswith("cu"):
            return member
        behaviour = getattr(self, f"_{name}")

        def call(*arguments):
            assert len(arguments) == member.__code__.co_argcount, name
            return self._real.CUresult.CUDA_SUCCESS, behaviour(*arguments)

        return call

    def _handle(self, *_):
        return 1

    _cuDeviceGetCount = _cuDeviceGet = _cuDevicePrimaryCtxRetain = _cuCtxPushCurrent = _cuCtxPopCurrent = _handle
    _cuStreamCreate = _cuStreamDestroy = _cuGraphDestroy = _cuGraphExecDestroy = _cuDeviceTotalMem = _handle
    _cuEventCreate = _cuEventRecord = _cuEventElapsedTime = _cuEventDestroy = _cuDriverGetVersion = _handle

    def cuMemGetInfo(self):
        return self._real.CUresult.CUDA_SUCCESS, 2**30 - sum(map(len, self._memory.values())), 2**30

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in GPU\0   "

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.compute_capability[attribute.name.endswith("MINOR")]

    def _cuMemAlloc(self, size):
        block = ctypes.create_string_buffer(size)
        self._memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _cuMemFree(self, address):
        del self._memory[address]

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        def copy():
            self._memory[target][:size] = self._memory[source][:size]

        enqueue(copy)

    _cuMemAllocHost, _cuMemFreeHost, _cuMemcpyDtoHAsync = _cuMemAlloc, _cuMemFree, _cuMemcpyHtoDAsync

    def _cuMemsetD8Async(self, address, byte, size, stream):
        enqueue(lambda: ctypes.memset(self._memory[address], byte, size))

    def _cuStreamSynchronize(self, stream):
        while pending:
            pending.pop(0)()

    def _cuStreamBeginCapture(self, stream, mode):
        capturing.append([])

    def _cuStreamEndCapture(self, stream):
        return capturing.pop()

    def _cuGraphInstantiate(self, graph, flags):
        return list(graph)

    def _cuGraphLaunch(self, graph, stream):
        pending.extend(graph)
