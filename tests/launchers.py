"""The variables that launchers give their processes."""


def srun(rank, per_node, nodes=2, nodelist="gpu[07-09,12],other", **more):
    variables = {"JOB_ID": 81, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank % per_node, "NODEID": rank // per_node}
    variables |= {"NTASKS": per_node * nodes, "STEP_NUM_TASKS": per_node * nodes, "STEP_NODELIST": nodelist}
    variables |= {"JOB_NUM_NODES": nodes, "STEP_NUM_NODES": nodes, "STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})"}
    return {f"SLURM_{name}": value for name, value in variables.items()} | more


def open_mpi(rank, per_node, nodes=2, **more):
    variables = {"RANK": rank, "SIZE": per_node * nodes, "LOCAL_RANK": rank % per_node, "LOCAL_SIZE": per_node}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in variables.items()} | more


def mpich(rank, per_node, nodes=2, **more):
    variables = {"PMI_RANK": rank, "PMI_SIZE": per_node * nodes}
    return variables | {"MPI_LOCALRANKID": rank % per_node, "MPI_LOCALNRANKS": per_node} | more


def torchrun(rank, per_node, nodes=2, **more):
    variables = {"RANK": rank, "WORLD_SIZE": per_node * nodes, "GROUP_WORLD_SIZE": nodes, "TORCHELASTIC_RUN_ID": "none"}
    variables |= {"LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node}
    return variables | {"MASTER_ADDR": "first", "MASTER_PORT": 29500} | more
