from ._model import ResVAE as ResVAE
from ._module import ResVAEModule as ResVAEModule
from ._training_plan import ResVAETrainingPlan as ResVAETrainingPlan
