from .api import load_sweep as load_sweep
from .api import run_sweep as run_sweep
from .errors import UserError as UserError
from .inference.detector import Detector as Detector
from .inference.draw import draw as draw
from .inference.teacher import Teacher as Teacher
from .report.study import Study as Study
from .structures import Detections as Detections
