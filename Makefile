VENV := build/venv

# More arguments for pytest, such as PYTEST='tests/e2e -k haswell'.
PYTEST ?=

# The tests of one file share an emulated host, which keeps one core busy.
# tests/conftest.py orders the files.
PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

# The debug kernel has no stock KVM, TCP/IP or userfaultfd.
DEBUG_TESTS := --full tests/kvm-unit/test_guests.py tests/e2e \
	-k 'not (stock or postcopy or test_cost or test_libvirt or test_qemu or test_mds or test_guest_tools or test_bench)'

.PHONY: debs test-packages modules qemu guest-tools survey-library calibrate demo dashboard test test-full test-debug fuzz bench bench-image bench-dashboard bench-exits bench-migration bench-report lint tools clean
.NOTPARALLEL:

modules: tools
	@lab/run modules

qemu: tools
	@lab/run qemu

guest-tools: tools
	@lab/run guest-tools

survey-library: tools
	@lab/run survey-library

calibrate: tools
	@lab/run calibrate

debs: tools
	@lab/run debs

demo: tools
	@lab/run demo

dashboard: $(VENV)/installed
	@lab/run dashboard $(DASHBOARD)

# An idle emulated host keeps a core busy, so a complete run builds QEMU before it boots any host.
TEST_PREREQUISITES := lint $(if $(PYTEST),,qemu)

test: $(TEST_PREREQUISITES)
	$(VENV)/bin/pytest $(PARALLEL) $(PYTEST)

test-full: $(TEST_PREREQUISITES)
	$(VENV)/bin/pytest $(PARALLEL) --full --resume $(PYTEST)

test-packages: $(VENV)/installed
	$(VENV)/bin/pytest tests/packages $(PYTEST)

test-debug: $(VENV)/installed
	EPTI_DEBUG_KERNEL=1 $(VENV)/bin/pytest $(or $(PYTEST),$(DEBUG_TESTS))

fuzz: $(VENV)/installed
	EPTI_FUZZ_SECONDS=600 $(VENV)/bin/pytest --capture=no tests/unit/test_fuzzers.py $(PYTEST)

bench: $(VENV)/installed
	@PYTHONPATH=lab:src $(VENV)/bin/python bench/matrix.py $(BENCH)

bench-image: tools
	@lab/run bench-image $(BENCH)

bench-dashboard: $(VENV)/installed
	PYTHONPATH=lab $(VENV)/bin/python bench/dashboard.py $(BENCH)

bench-exits: tools
	PYTHONPATH=lab python3 bench/exits.py $(BENCH)

bench-migration: tools
	PYTHONPATH=lab python3 bench/migration/run.py $(BENCH)

bench-report: $(VENV)/installed
	PYTHONPATH=src $(VENV)/bin/python bench/history_report.py $(BENCH)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	PYTHONPATH=src $(VENV)/bin/lint-imports --no-cache
	lab/run lint

$(VENV)/installed: lab/requirements.txt | tools
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

tools:
	@lab/install-tools

clean:
	rm -rf build
