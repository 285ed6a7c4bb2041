PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# The tests start thousands of processes, which would each compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo bundle test test-rest release-check test-slow test-failures test-api test-shared test-vm test-browser test-manual test-installs test-torch test-slurm compare-slurm test-frameworks chaos soak fuzz bench lint docs

# More workers than cores, since most tests wait on other processes.
WORKERS ?= 6
PYTEST := $(BIN)/pytest -n $(WORKERS)
# The tests with these markers are not in `make test`. CI runs the first kind, but not the second.
REST := slow or failures or api or shared or browser or manual or installs or slurm
LONG := release or torch or frameworks or vm

demo: .venv/.runtime
	@sh examples/demo.sh

bundle: .venv/.runtime
	@$(BIN)/python -m vramq.bundle.build dist

test: .venv/.dev
	$(PYTEST) -m "not ($(REST) or $(LONG))"

# One run for all the tiers, so that the waits of one are filled with the work of another.
test-rest: .venv/bin/promtool
	$(PYTEST) -m "($(REST)) and not ($(LONG))"

release-check: .venv/.slurm-clients .venv/bin/promtool
	$(PYTEST) --no-forks -m "not ($(REST) or $(LONG))"
	$(BIN)/pytest -n 3 -m "release and not torch"
	$(MAKE) -j1 test-torch test-frameworks fuzz chaos soak

test-slow: .venv/.dev
	$(PYTEST) -m slow

test-failures: .venv/.dev
	$(PYTEST) -m failures

test-api: .venv/.dev
	$(PYTEST) -m "api and not slurm"

test-shared: .venv/.dev
	$(BIN)/pytest -n 3 -m "shared and not torch"

test-vm: .venv/.dev
	$(BIN)/pytest --timeout 3600 -m vm

test-browser: .venv/bin/promtool
	$(BIN)/pytest -n 2 -m browser

test-manual: .venv/.dev
	$(BIN)/pytest -n 2 -m "manual and not torch"

test-installs: .venv/.dev
	$(BIN)/pytest -n 2 -m installs

test-torch: .venv/.examples
	$(BIN)/pytest -n 2 -m torch

test-slurm: .venv/.slurm-clients
	$(BIN)/pytest -n 3 -m slurm

compare-slurm: .venv/.real-slurm
	$(BIN)/python -m tests.support.real_slurm .venv/real-slurm $(CASES)

test-frameworks: .venv/.frameworks
	$(BIN)/pytest -m frameworks

SEED ?= 1
chaos: .venv/.dev
	$(BIN)/pytest -s --timeout 3600 --chaos 1000,100,$(SEED) tests/acceptance/test_chaos.py
	$(BIN)/pytest -s --timeout 3600 --chaos 1000,100,$(SEED) tests/shared/test_chaos.py

KILLS ?= 1000
soak: .venv/.dev
	$(BIN)/pytest -s --timeout 3600 --soak $(KILLS),$(SEED) tests/soak

fuzz: .venv/.dev
	$(BIN)/pytest -n 2 --timeout 3600 -m hypothesis --hypothesis-profile long --hypothesis-seed $(SEED)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.unlike_jobs
	$(BIN)/python -m benchmarks.large_sweeps
	$(BIN)/python -m benchmarks.long_queue
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.readers
	$(BIN)/python -m benchmarks.usage

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m tests.manual.option_table
	$(BIN)/python -m tests.manual.slurm_flags

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@touch $@

.venv/.examples: .venv/.dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[examples]'
	@touch $@

.venv/.frameworks: .venv/.examples
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[frameworks]'
	@touch $@

.venv/.slurm-clients: .venv/.examples
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[slurm-clients]'
	@touch $@

# Debian's package is only unpacked, since installing it would start a server and add an account.
.venv/bin/promtool: .venv/.dev
	cd .venv && apt-get download -qq prometheus && dpkg -x prometheus_*.deb prometheus && rm prometheus_*.deb
	cp .venv/prometheus/usr/bin/prometheus .venv/prometheus/usr/bin/promtool $(BIN)

# These too are only unpacked. The versions in the libraries' names are those of Debian 12.
SLURM_PACKAGES := slurmctld slurmd slurmdbd slurm-client slurm-wlm-basic-plugins slurm-wlm-mysql-plugin \
	munge mariadb-server-core libmunge2 libhwloc15 libnuma1 libmariadb3 libaio1 liburing2 libreadline8
.venv/.real-slurm: .venv/.dev
	rm -rf .venv/real-slurm && mkdir .venv/real-slurm
	cd .venv/real-slurm && apt-get download -qq $(SLURM_PACKAGES) && for deb in *.deb; do dpkg -x $$deb . && rm $$deb || exit; done
	@touch $@
