from fl_client.config import SecureDemand
from fl_client.memory import Memory
from fl_client.step import Inputs
from fl_shared.frames import Frame
from fl_shared.messages import Assignment, Brief


class Masking:
    def __init__(self, name: str, memory: Memory, demand: SecureDemand | None) -> None: ...
    def answer(self, brief: Brief, assignment: Assignment) -> dict: raise NotImplementedError
    def mask(self, brief: Brief, assignment: Assignment, inputs: Inputs, plain: Frame) -> Frame: raise NotImplementedError
    def close_job(self, job: str) -> None: ...
