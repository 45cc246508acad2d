"""The private names of torch that this package uses. Importing it checks that torch has them.

A name that is only assigned to, or that only some objects have, would otherwise go missing without an error.
FSDP, `DTensor` and the compiler take long to import, so their names are checked where that happens.
"""

import torch

from abreast import versions

_BY_OWNER = {
    "torch:": "_disable_dynamo _foreach_add_ _foreach_copy_ _foreach_mul_ _foreach_norm _fused_adam_ "
    "_fused_adamw_",
    "torch._guards:": "CompileContext.try_get",
    "torch:_C.": """_are_functorch_transforms_active _current_autograd_node _current_graph_task_id
        _dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device DisableTorchFunctionSubclass
        _has_storage _storage_Use_Count _swap_tensor_impl _will_engine_execute_node""",
    "torch:_C._functions.": "AccumulateGrad.variable",
    "torch._C:": """_len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack
        _dynamo.eval_frame.set_code_exec_strategy DisableTorchFunction""",
    "torch:Tensor.": "_backward_hooks _base _is_view _post_accumulate_grad_hooks _version",
    "torch:UntypedStorage.": "_cdata",
    "torch.autograd:": """_engine_run_backward _is_checkpoint_valid
        Variable._execution_engine.queue_callback profiler._is_profiler_enabled""",
    "torch.distributed.distributed_c10d:": """_get_default_store _world.pg_group_ranks _world.pg_names
        _world.group_count ProcessGroup._get_sequence_number_for_group""",
    "torch.nn:": """Module._call_impl Module._compiled_call_impl modules.batchnorm._BatchNorm
        parallel.DistributedDataParallel._active_ddp_module""",
    "torch.optim.optimizer:": "_global_optimizer_post_hooks _global_optimizer_pre_hooks",
    "torch.utils.data._utils.pin_memory:": "pin_memory",
}

versions.require("torch", (owner + name for owner, names in _BY_OWNER.items() for name in names.split()))
versions.require_attributes(
    "torch", torch.nn.Module(), ["_buffers", "_forward_hooks", "_non_persistent_buffers_set", "_parameters"]
)
versions.require_attributes("torch", torch.utils.data.RandomSampler(range(1)), ["_num_samples"])

BACKWARD_SHOWS_INPUTS = versions.release("torch") >= (2, 13)  # to their `__torch_function__`
CAN_SWAP_STORAGE = versions.release("torch") >= (2, 13)  # it only saves copies
if CAN_SWAP_STORAGE:
    versions.require("torch", ["torch:UntypedStorage._swap_data_ptr_"])

HAS_SINGLE_COLLECTIVES = hasattr(torch.distributed.ProcessGroup, "all_gather_single")  # their public names
if not HAS_SINGLE_COLLECTIVES:
    versions.require("torch", ["torch.distributed:ProcessGroup._allgather_base"])
    versions.require("torch", ["torch.distributed:ProcessGroup._reduce_scatter_base"])


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Check that an optimizer has the private names. Making one at import would import the compiler."""
    versions.require_attributes(
        "torch", optimizer, ["_optimizer_step_post_hooks", "_optimizer_step_pre_hooks"]
    )
