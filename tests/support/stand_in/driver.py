"""The CUDA driver calls that mgym makes, over host memory. Work is queued until a synchronize, as on a GPU."""

import collections
import ctypes
import threading

pending = []
capturing = []


def enqueue(work):
    """Add work to the graph that is being captured, or else to the stream."""
    (capturing[-1] if capturing else pending).append(work)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)
def event_elapsed_time(milliseconds, start, end):
    milliseconds[0] = 1
    return 0


class Driver:
    """Answers each call cuName with the method _cuName, after checking the number of arguments."""

    compute_capability = (9, 0)

    def __init__(self, real):
        self._real = real
        self._memory = {}
        self._contexts = collections.defaultdict(list)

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

    _cuDeviceGetCount = _cuDeviceGet = _cuDevicePrimaryCtxRetain = _handle
    _cuStreamCreate = _cuStreamDestroy = _cuGraphDestroy = _cuGraphExecDestroy = _cuDeviceTotalMem = _handle
    _cuEventCreate = _cuEventRecord = _cuEventDestroy = _cuDriverGetVersion = _handle

    def _cuEventElapsedTime(self, start, end):
        # What cuda-bindings 13 does on a driver before 570.
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    def _cuGetProcAddress(self, symbol, version, flags):
        assert symbol == b"cuEventElapsedTime"
        assert version < 12080
        return ctypes.cast(event_elapsed_time, ctypes.c_void_p).value

    def _cuCtxPushCurrent(self, context):
        self._contexts[threading.get_ident()].append(context)

    def _cuCtxPopCurrent(self):
        return self._contexts[threading.get_ident()].pop()

    def _cuCtxGetCurrent(self):
        return [0, *self._contexts[threading.get_ident()]][-1]

    def cuMemGetInfo(self):
        return self._real.CUresult.CUDA_SUCCESS, 2**30 - sum(map(len, self._memory.values())), 2**30

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in GPU\0   "

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.compute_capability[attribute.name.endswith("MINOR")]

    def _cuMemAlloc(self, size):
        room = ctypes.create_string_buffer(size + 256)
        block = (ctypes.c_char * size).from_buffer(room, -ctypes.addressof(room) % 256)
        self._memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _cuMemFree(self, address):
        del self._memory[address]

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        def copy():
            # A source that the driver did not allocate is the caller's own array.
            given = self._memory[source] if source in self._memory else ctypes.string_at(source, size)
            self._memory[target][:size] = given[:size]

        enqueue(copy)

    _cuMemAllocHost, _cuMemFreeHost, _cuMemcpyDtoHAsync = _cuMemAlloc, _cuMemFree, _cuMemcpyHtoDAsync

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        enqueue(lambda: ctypes.memmove(target, source, size))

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
