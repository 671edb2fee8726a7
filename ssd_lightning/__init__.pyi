from .errors import UserError as UserError
from .inference.detector import Detector as Detector
from .inference.draw import draw as draw
from .structures import Detections as Detections
