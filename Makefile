# Each target sets up what it needs, under ~/.cache, the first time it runs. Debian or Ubuntu on x86-64.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq

# torch 2.4.1 with the real torch-directml, on a software device.
DIRECTML := AUTOSHIM_TEST_DEVICE=directml tests/softdml/run
# The software device at its harshest: see tests/softdml/README.md.
HARSH := SOFTDML_RECIPROCAL=1 SOFTDML_COARSE_SINE=1 SOFTDML_POISON=1
# Current torch with torchvulkan, on Mesa's software driver.
VULKAN_HOME := $(CACHE)/autoshim/vulkan
VULKAN := AUTOSHIM_TEST_DEVICE=vulkan $(VULKAN_HOME)/bin/python
# The same Python with no backend loaded, and the tests that need none.
NO_DEVICE := AUTOSHIM_TEST_DEVICE=none TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(VULKAN_HOME)/bin/python
QUICK := tests/policy tests/reporting tests/rewrites/test_formulas.py tests/cli/test_options.py tests/test_docs.py \
	tests/diagnosis/crash/test_endings.py tests/diagnosis/crash/test_last_words.py
SOFTWARE_DRIVERS := mesa-vulkan-drivers libvulkan1 pocl-opencl-icd
CURRENT_LIBRARIES := transformers==5.27.1 accelerate==1.16.0
# Current libraries without a torch. The backports' tests put them first on the path of both environments.
CURRENT_HOME := $(CACHE)/autoshim/current

# The Windows builds of Python, torch 2.4.1 and torch-directml, under Wine, on the software device.
# A socket there cannot take as long a timeout as one that may be set for this system.
WINDOWS := AUTOSHIM_TEST_DEVICE=directml HF_HUB_ETAG_TIMEOUT=600 python3 tests/on_windows.py
WINE := wine wine64 wine64-tools libwine-dev
# The reported cases, the plugin's tensor records, the commands, child processes and files.
WINDOWS_CORE := tests/test_programs.py tests/backends/directml/test_views.py tests/routing/test_advice.py \
	$(wildcard tests/cli/test_run*.py) tests/cli/test_debug.py tests/cli/test_doctor.py \
	tests/diagnosis/probe/test_command.py tests/diagnosis/test_worker.py tests/diagnosis/crash \
	tests/patches/test_reversal.py tests/policy tests/test_files.py tests/test_install.py \
	-k "not real_model and not each_program"

PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest --quiet --numprocesses=logical --maxprocesses=8 --dist=worksteal
# Naming the files spares each worker the collection of the whole suite.
WITHOUT_FLOAT64 = -m without_float64 $(shell grep -rl --include='test_*.py' without_float64 tests)

export PYTHONPATH := $(CURDIR)
export OMP_NUM_THREADS := 1

.PHONY: demo test lint test-directml test-vulkan test-windows test-windows-core test-newest-torch conformance harm
.PHONY: backports-sweep backports-chat directml-env zoo-env current-env vulkan-env windows-env
.PHONY: compile-sweep large-models quick ci lint-linux conformance-sample test-frozen python-env
.NOTPARALLEL:

demo: directml-env
	$(DIRECTML) examples/frame_interpolation.py

quick: lint-linux
	$(NO_DEVICE) -m pytest --quiet $(QUICK)

test: lint test-vulkan test-directml

# All that a change must pass before it is merged. The tests under Wine need micromamba.
ci: test conformance-sample test-windows-core

lint: lint-linux
	$(NO_DEVICE) -m mypy --platform win32 --cache-dir .mypy_cache/win32

lint-linux: python-env
	$(NO_DEVICE) -m ruff check
	$(NO_DEVICE) -m ruff format --check
	$(VULKAN_HOME)/bin/lint-imports --no-cache
	$(NO_DEVICE) -m mypy

test-vulkan: vulkan-env
	$(VULKAN) $(PYTEST)

test-directml: zoo-env current-env
	$(DIRECTML) $(PYTEST)
	SOFTDML_FP64=0 $(DIRECTML) $(PYTEST) $(WITHOUT_FLOAT64)
	$(HARSH) $(DIRECTML) $(PYTEST) $(addprefix tests/rewrites/test_,magnitudes.py exactness.py special_values.py integers.py)

test-windows: windows-env
	tests/softdml/setup-windows.sh --no-deps -r tests/programs/requirements.txt
	tests/softdml/run-windows tests/softdml/verify.py
	$(WINDOWS)
	SOFTDML_FP64=0 $(WINDOWS) $(WITHOUT_FLOAT64)

test-windows-core: windows-env
	$(WINDOWS) $(WINDOWS_CORE)

# enable() on the newest torch on PyPI, for which there may be no backend yet. It takes 6 GB.
test-newest-torch:
	@test -x $(CACHE)/autoshim/newest/bin/pip || python3 -m venv $(CACHE)/autoshim/newest
	$(CACHE)/autoshim/newest/bin/python $(PIP_INSTALL) --upgrade torch pytest .
	$(CACHE)/autoshim/newest/bin/python -m pytest --quiet --noconftest tests/test_later_torch.py

# Freezes a program with PyInstaller and runs it. It takes 6 GB for a few minutes.
test-frozen: directml-env
	$(DIRECTML) $(PIP_INSTALL) pyinstaller
	$(DIRECTML) -m pytest --quiet tests/frozen.py

conformance: directml-env
	$(DIRECTML) -m autoshim probe --columns float32 backward strided in-place int64 bool float16 --fail-under 99.5
	$(DIRECTML) -m autoshim probe --columns float64 bfloat16 complex64 --fail-under 99

conformance-sample: directml-env
	$(DIRECTML) -m autoshim probe --quick --slice 0.15 --fail-under 99

# Compiled modules, models and a pretrained language model on both backends, and many more recordings.
compile-sweep: zoo-env vulkan-env
	AUTOSHIM_TEST_SAMPLES=10000 $(DIRECTML) $(PYTEST) tests/compiler/sweeps.py
	AUTOSHIM_TEST_SAMPLES=10000 $(VULKAN) $(PYTEST) tests/compiler/sweeps.py
	AUTOSHIM_TEST_SCALE=20 $(DIRECTML) $(PYTEST) tests/recording

harm: directml-env
	$(DIRECTML) tests/harm/cpu_sweep.py
	$(DIRECTML) tests/harm/random_programs.py --count 5000
	AUTOSHIM_TEST_SAMPLES=10000 $(DIRECTML) $(PYTEST) tests/harm/test_modules.py
	$(HARSH) $(DIRECTML) $(PYTEST) tests/rewrites
	for seed in 1 2 3; do AUTOSHIM_TEST_SEED=$$seed $(DIRECTML) $(PYTEST) tests/rewrites/test_magnitudes.py || exit; done

# Every small causal language model against a current torch, and the names that libraries use and the backports lack.
backports-sweep: current-env
	PYTHONPATH=$(CURDIR):$(CURDIR)/tests:$(CURDIR)/tests/programs $(DIRECTML) tests/backports/missing_names.py
	$(DIRECTML) -m pytest --quiet --capture=no tests/backports/sweeps.py -k language_model

# It downloads a model of 270 MB.
backports-chat: current-env
	$(DIRECTML) -m pytest --quiet tests/backports/sweeps.py -k chat_model

# Full-size Llamas in dry mode, and a pretrained bfloat16 model of 270 MB, which it downloads.
large-models: current-env
	$(DIRECTML) -m pytest --quiet tests/tensor/test_published.py tests/tensor/large_models.py

directml-env:
	@command -v g++ >/dev/null && python3 -c 'import ensurepip' || ($(APT_INSTALL) g++ python3-venv)
	tests/softdml/setup.sh
	$(DIRECTML) $(PIP_INSTALL) -r tests/requirements.txt

zoo-env: directml-env
	$(DIRECTML) $(PIP_INSTALL) --no-deps -r tests/programs/requirements.txt

current-env: directml-env vulkan-env
	@cmp -s tests/programs/requirements-current.txt $(CURRENT_HOME)/requirements.txt || ( rm -rf $(CURRENT_HOME) && \
		$(DIRECTML) $(PIP_INSTALL) --no-deps --no-compile --target $(CURRENT_HOME)/site-packages \
			-r tests/programs/requirements-current.txt && \
		cp tests/programs/requirements-current.txt $(CURRENT_HOME)/requirements.txt )

windows-env:
	@command -v g++ >/dev/null && python3 -c 'import ensurepip' || ($(APT_INSTALL) g++ python3-venv)
	@dpkg -s $(WINE) >/dev/null 2>&1 || ($(APT_INSTALL) --no-install-recommends $(WINE))
	tests/softdml/setup-windows.sh -r tests/requirements.txt

vulkan-env: python-env
	@dpkg -s $(SOFTWARE_DRIVERS) >/dev/null 2>&1 || ($(APT_INSTALL) $(SOFTWARE_DRIVERS))

python-env: $(VULKAN_HOME)/installed

$(VULKAN_HOME)/installed: Makefile tests/requirements.txt tests/requirements-lint.txt
	@python3 -c 'import ensurepip' || ($(APT_INSTALL) python3-venv)
	@test -x $(VULKAN_HOME)/bin/pip || python3 -m venv $(VULKAN_HOME)
	$(VULKAN) $(PIP_INSTALL) torch==2.13.0 torchvulkan==0.2.1 $(CURRENT_LIBRARIES) \
		-r tests/requirements.txt -r tests/requirements-lint.txt
	@touch $@
