"""Ops that torch-npu has a kernel for, but that an Atlas A2 or A3 runs on its few Arm cores, the AI CPU.

Each entry names the file, in CANN's ops-math or ops-nn, that chooses between the AI Core and the AI CPU.
"""

import torch

FLOATS = {torch.float32, torch.float16, torch.bfloat16}
# Each op is denied for every dtype but these.
ON_AI_CORE = {
    "rshift": set(),  # right_shift.cpp
    "bitwise_right_shift": set(),
    "bitwise_and": {torch.bool, torch.int16, torch.int32, torch.int64},  # bitwiseand.cpp
    "floor_divide": FLOATS | {torch.int8, torch.uint8, torch.int32},  # floordiv.cpp
    "cumsum": FLOATS,  # cumsum.cpp. It has int32 too, but torch sums integers as int64
    "sort": FLOATS,  # sort.cpp
    "topk": FLOATS,  # topk.cpp
    "argmax": FLOATS | {torch.int32, torch.int64},  # argmax_v2.cpp
    "gather": FLOATS | {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64},  # gather_elements.cpp
    "index_copy": FLOATS | {torch.int32, torch.int64},  # scatter_update.cpp
    "linalg_solve_triangular": set(),  # triangular_solve.cpp
    "triangular_solve": set(),
}


def check(op, args, kwargs):
    name = "floor_divide" if kwargs.get("rounding_mode") == "floor" else op.overloadpacket.__name__.strip("_")
    if name in ON_AI_CORE and args[0].dtype not in ON_AI_CORE[name]:
        raise RuntimeError(f"{op} on {args[0].dtype} would run on the AI CPU")
    if name == "gather" and (args[1] + 1) % args[0].dim():  # from 3 MB on, which a small model would never reach
        raise RuntimeError(f"{op} along an earlier axis than the last would run on the AI CPU")
    if name == "index_copy" and args[1] % args[0].dim():  # aclnn_index_copy.cpp
        raise RuntimeError(f"{op} along a later axis than the first would copy the whole tensor twice")
