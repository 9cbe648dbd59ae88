"""The packages that training programs commonly import."""

import re

# The distributions whose module has another name.
DISTRIBUTION_OF_MODULE = {
    "absl": "absl-py",
    "Bio": "biopython",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "GitPython",
    "hydra": "hydra-core",
    "open_clip": "open-clip-torch",
    "PIL": "pillow",
    "pkg_resources": "setuptools",
    "pynvml": "nvidia-ml-py",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}
WELL_KNOWN_MODULES = re.findall(
    r"\w+",
    """accelerate albumentations bitsandbytes datasets deepspeed diffusers einops evaluate flash_attn h5py imageio jax
    joblib keras librosa lightgbm lightning loguru matplotlib mmcv mmengine mpi4py networkx nltk numba numpy omegaconf
    openai optuna pandas peft plotly psutil pyarrow pydantic spacy statsmodels sympy xarray xgboost
    pytorch_lightning ray requests safetensors scipy seaborn sentence_transformers sentencepiece tensorboard
    tensorboardX tensorflow tiktoken timm tokenizers torch torch_geometric torchaudio torchmetrics torchvision tqdm
    transformers triton trl vllm wandb xformers""",
)
