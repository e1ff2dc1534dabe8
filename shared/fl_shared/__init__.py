"""What the server and the sites both speak. A transform of one's own needs only these names."""

from fl_shared.transforms import Step, Transform
from fl_shared.vector import Vector

__all__ = ["Step", "Transform", "Vector"]
