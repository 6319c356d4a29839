"""Lists the settings that need no finding: those that a library's file carries, and those that are not to travel."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


_CARRIED = _any_of(
    r"random\.(seed|setstate)|sys\.(argv|path|setrecursionlimit).*|os\.(environ|putenv).*|(logging|warnings)\..*",
    r"decimal\.setcontext|csv\.register_dialect",
    r"numpy\.(random\.(seed|set_state)|seterr)",
    r"pandas\.(set_option|options\..*)",
    r"(matplotlib(\.pyplot)?|pylab)\.(rcParams.*|style\.use|set_cmap)|seaborn\.set.*",
    r"sklearn\.set_config",
    r"torch(\.\w+)?\.(manual_seed(_all)?|seed(_all)?|set_rng_state(_all)?)|torch\.default_generator\..*",
    r"torch\.set_(default_(device|dtype)|num_threads|printoptions|float32_matmul_precision|flush_denormal)",
    r"torch(\.autograd)?\.set_(grad_enabled|detect_anomaly|anomaly_enabled)|torch\.cuda\.set_device",
    r"torch\.(use_deterministic_algorithms|set_deterministic_debug_mode)",
    r"torch\.backends\.(cudnn\.(enabled|benchmark|deterministic)|mkldnn\.enabled)",
    r"torch\.backends\.((cudnn|cuda\.matmul)\.allow_tf32|.*fp32_precision|cuda\.matmul\.allow_.f16_.*)",
    r"torch\.backends\.cuda\.enable_(flash|mem_efficient|math|cudnn)_sdp",
    r"(lightning|pytorch_lightning|lightning_fabric)\.(.*\.)?seed_everything",
    r"jax\.tree_util\.register_.*",
    r"(tensorflow\.)?keras\..*\.set_(random_seed|floatx|epsilon|image_data_format|dtype_policy|global_policy)",
    r"tensorflow\.random\.set_seed|tensorflow\.config\.experimental\.(en|dis)able_op_determinism",
    r"gymnasium\.(.*\.)?regist.*",
    r"mlflow\.(set_(tracking_uri|experiment.*|tags?|.*_tags?|.*_alias)|register_model|(\w+\.)?autolog)",
    r"wandb\.(init|use_\w+|config.*|run\..*|summary.*)",
    r"polars\.Config\..*",
    r"tqdm\.(.*\.)?pandas",
)
_OF_THE_PROCESS = _any_of(
    r"(IPython|ipykernel|ipywidgets|jupyter_trainer|matplotlib_inline|__main__|debugpy)\..*|.*\.set_trace",
    r"(asyncio|atexit|faulthandler|resource|signal|threading|tracemalloc)\..*|gc\.(en|dis)able",
    r"sys\.(std.*|modules.*|meta_path.*|\w*hooks?|settrace|setprofile|addaudithook|executable|prefix)",
    r"builtins\.(input|display|get_ipython)|os\.(set|register).*|getpass\..*",
    r"(matplotlib(\.pyplot)?|pylab)\.(use|setp|set_loglevel)|pandas\.plotting\..*",
    r"torch\.(set_num_interop_threads|(cuda|mps|xpu|accelerator)\.(.*\.)?(set|init).*)",
    r"(mimetypes|PIL\.Image)\.init|polars\.(en|dis)able_string_cache",
    r"tensorflow\.config\.(.*\.)?set_(memory_growth|visible_devices|\w+_device_configuration|\w+_threads)",
    r"jax\.config\.update\('jax_(platform|cuda|rocm|compilation_cache).*",
)
_CHANGES_NO_RESULT = re.compile(
    r"log(ging|ger|_?level)|verbos|progress_?bar|warning|traceback|threads?\b|notebook|^(colorama|rich|tqdm)\.",
    re.IGNORECASE,
)


def is_carried(path: str) -> bool:
    """Tell whether a library's file carries what is assigned to, or set by, a path such as "torch.manual_seed"."""
    return bool(_CARRIED.fullmatch(path))


def is_of_the_process(path: str) -> bool:
    """Tell whether it sets what each process has for itself, such as its streams, its handlers or its devices."""
    return bool(_OF_THE_PROCESS.fullmatch(path))


def changes_no_result(path: str) -> bool:
    """Tell whether it sets only speed or what is logged. That travels if it can, and is never worth a refusal."""
    return bool(_CHANGES_NO_RESULT.search(path))
