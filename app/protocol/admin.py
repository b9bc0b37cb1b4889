"""The request models of the admin routes, which are vLLM's and SGLang's."""

from typing import Annotated, Literal, Self

from pydantic import Base64Bytes, BaseModel, Field, model_validator

from engine.transfer.messages import TensorSpec, TransferGroup
from engine.transfer.packing import ALIGNMENT

_NCCL_ID_BYTES = 128
Name = Annotated[str, Field(min_length=1, max_length=256)]
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
DtypeName = Literal[
    "float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip


class LoadAdapterBody(BaseModel):
    lora_name: Name
    lora_path: Location
    load_inplace: bool = False


class UnloadAdapterBody(BaseModel):
    lora_name: Name


class UpdateFromDiskBody(BaseModel):
    model_path: Location
    weight_version: Name | None = None


class InitInfo(BaseModel):
    master_address: Name | None = None
    master_port: int | None = Field(None, ge=1, le=65535)
    nccl_unique_id_b64: Base64Bytes | None = None
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2)
    packed: bool = False
    packed_buffer_size_bytes: int = Field(1 << 30, ge=ALIGNMENT)

    @model_validator(mode="after")
    def _check_rendezvous(self) -> Self:
        if bool(self.nccl_unique_id_b64) == bool(self.master_address and self.master_port):
            raise ValueError("give either master_address and master_port, or nccl_unique_id_b64")
        if self.nccl_unique_id_b64 and len(self.nccl_unique_id_b64) != _NCCL_ID_BYTES:
            raise ValueError(f"nccl_unique_id_b64 must hold {_NCCL_ID_BYTES} bytes")
        return self

    def group(self, backend: str) -> TransferGroup:
        master = (self.master_address, self.master_port) if self.master_address and self.master_port else None
        chunk_bytes = self.packed_buffer_size_bytes if self.packed else None
        return TransferGroup(
            backend, self.rank_offset, self.world_size, master, self.nccl_unique_id_b64, chunk_bytes
        )


class InitTransferBody(BaseModel):
    init_info: InitInfo


class UpdateInfo(BaseModel):
    names: list[str] = []
    dtype_names: list[DtypeName] = []
    shapes: list[list[Annotated[int, Field(ge=0, lt=1 << 40)]]] = []
    src: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must have the same length")
        return self

    @property
    def specs(self) -> list[TensorSpec]:
        return list(map(TensorSpec, self.names, self.dtype_names, self.shapes))


class UpdateWeightsBody(BaseModel):
    update_info: UpdateInfo


class FinishUpdateBody(BaseModel):
    weight_version: Name | None = None
    baseline: None = Field(None, description="Checksums of the weights are not supported.")


class WeightVersionBody(BaseModel):
    new_version: Name
