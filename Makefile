# Each target sets up what it needs, under ~/.cache, the first time it runs. Debian or Ubuntu on x86-64.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq

# torch 2.4.1 with the real torch-directml, on a software device.
DIRECTML := AUTOSHIM_TEST_DEVICE=directml tests/softdml/run
# Current torch with torchvulkan, on Mesa's software driver.
VULKAN_HOME := $(CACHE)/autoshim/vulkan
VULKAN := AUTOSHIM_TEST_DEVICE=vulkan $(VULKAN_HOME)/bin/python
CURRENT_LIBRARIES := transformers==5.27.1 accelerate==1.16.0

PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest --quiet --numprocesses=logical --maxprocesses=8 --dist=worksteal

export PYTHONPATH := $(CURDIR)
export OMP_NUM_THREADS := 1

.PHONY: demo test lint test-directml test-vulkan conformance harm directml-env zoo-env vulkan-env
.NOTPARALLEL:

demo: directml-env
	$(DIRECTML) examples/frame_interpolation.py

test: lint test-vulkan test-directml

lint: vulkan-env
	$(VULKAN) -m ruff check
	$(VULKAN) -m ruff format --check
	$(VULKAN_HOME)/bin/lint-imports --no-cache
	$(VULKAN) -m mypy
	$(VULKAN) -m mypy --platform win32

test-vulkan: vulkan-env
	$(VULKAN) $(PYTEST)

test-directml: zoo-env
	$(DIRECTML) $(PYTEST)
	SOFTDML_FP64=0 $(DIRECTML) $(PYTEST) -m without_float64

conformance: directml-env
	$(DIRECTML) -m autoshim probe --columns float32 backward strided in-place int64 bool float16 --fail-under 99.5
	$(DIRECTML) -m autoshim probe --columns float64 bfloat16 complex64 --fail-under 99

harm: directml-env
	$(DIRECTML) tests/harm/cpu_sweep.py
	$(DIRECTML) tests/harm/random_programs.py --count 5000

directml-env:
	@command -v g++ >/dev/null && python3 -c 'import ensurepip' || ($(APT_INSTALL) g++ python3-venv)
	tests/softdml/setup.sh
	$(DIRECTML) $(PIP_INSTALL) -r tests/requirements.txt

zoo-env: directml-env
	$(DIRECTML) $(PIP_INSTALL) --no-deps -r tests/programs/requirements.txt

vulkan-env:
	@dpkg -s mesa-vulkan-drivers libvulkan1 >/dev/null 2>&1 || ($(APT_INSTALL) mesa-vulkan-drivers libvulkan1)
	@python3 -c 'import ensurepip' || ($(APT_INSTALL) python3-venv)
	@test -x $(VULKAN_HOME)/bin/pip || python3 -m venv $(VULKAN_HOME)
	$(VULKAN) $(PIP_INSTALL) torch==2.13.0 torchvulkan==0.2.1 $(CURRENT_LIBRARIES) \
		-r tests/requirements.txt -r tests/requirements-lint.txt
