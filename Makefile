PYTHON ?= python3
BIN := .venv/bin
NEWEST := 3.14
OLDEST_CELERY := 5.5
EXTRAS := celery,dev,django,docs,examples,monitor,otel,postgres,testing
SLOT_TESTS := tests/drivers/test_*_contract.py tests/client/test_unique.py tests/client/test_routing.py \
	tests/workflows/test_workflows.py tests/flow_control tests/scheduler tests/events
POOLER_TESTS := $(SLOT_TESTS) tests/client/test_staging.py tests/control
LEASE_TESTS := tests/worker/test_liveness.py tests/drivers/postgres/test_outages.py
STORE_TESTS := tests/client/test_unique.py tests/workflows/test_workflows.py tests/flow_control \
	tests/test_jobs.py
VALKEY_TESTS := tests/drivers/test_*_contract.py tests/drivers/redis tests/formats/test_version_1.py \
	-k 'not amqp and not sqlite and not rabbitmq and not postgres'

.PHONY: demo docs photos documents lint bench bench-postgres bench-growth bench-durable bench-flow bench-history chaos soak
.PHONY: test-fast test test-libraries test-brokers test-faults test-clusters test-postgres test-valkey test-newest

demo: .venv/runtime.stamp
	$(BIN)/python examples/demo.py

docs: .venv/docs.stamp
	$(BIN)/mkdocs build --strict

photos: .venv/examples.stamp
	PYTHONPATH=examples $(BIN)/python -m photos

documents: .venv/examples.stamp
	PYTHONPATH=examples $(BIN)/python -m documents

test-fast: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 4 -m 'not slow and not faults and not libraries'

test: lint
	$(BIN)/pytest --numprocesses 4 -m 'not faults and not libraries'

test-libraries: .venv/dev.stamp .venv/oldest-celery.stamp
	$(BIN)/pytest --numprocesses 4 -m 'libraries and not faults'

test-brokers: .venv/dev.stamp .venv/oldest-celery.stamp
	$(BIN)/pytest --numprocesses 4 -m 'not faults' --brokers=others

test-faults: .venv/dev.stamp .venv/oldest-celery.stamp
	$(BIN)/pytest --numprocesses 5 -m faults --brokers=all

test-clusters: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 tests/drivers/topologies
	$(BIN)/pytest --numprocesses 4 --redis-cluster $(SLOT_TESTS)
	$(BIN)/pytest --numprocesses 4 --redis-slotted $(SLOT_TESTS)

# The other targets run PostgreSQL directly, and as both the broker and the store.
test-postgres: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 4 -m 'not faults' --pgbouncer $(POOLER_TESTS)
	$(BIN)/pytest --numprocesses 4 --pgbouncer $(LEASE_TESTS)
	$(BIN)/pytest --numprocesses 4 -m 'not faults' --postgres-store $(STORE_TESTS)

test-valkey: .venv/dev.stamp
	valkey=$$(.ci/find-valkey) && if [ -z "$$valkey" ]; then echo "this system has no build of Valkey"; else \
		REDIS_SERVER=$$valkey $(BIN)/pytest --numprocesses 4 $(VALKEY_TESTS); fi

test-newest: .venv/$(NEWEST).stamp .venv/$(NEWEST)/oldest-celery.stamp
	.venv/$(NEWEST)/bin/pytest --numprocesses 4 -m 'not faults'

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.race

bench-postgres: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.race --brokers postgres

bench-growth: .venv/dev.stamp
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.fan_in
	$(BIN)/python -m benchmarks.events
	$(BIN)/python -m benchmarks.ping
	$(BIN)/python -m benchmarks.schedules
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.postgres

# With BASE=<commit>, it also compares the plain drain with that commit's.
bench-durable: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.durable $(if $(BASE),--base $(BASE))

# With BASE=<commit>, it also compares the plain drain with that commit's.
bench-flow: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.flow_control $(if $(BASE),--base $(BASE))

bench-history: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks.history

chaos: .venv/dev.stamp
	$(BIN)/python -m benchmarks.chaos

soak: .venv/dev.stamp
	$(BIN)/python -m benchmarks.soak

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("aqworker needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/runtime.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/examples.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[examples,monitor]'
	@touch $@ .venv/runtime.stamp

.venv/docs.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	@touch $@ .venv/runtime.stamp

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	@touch $@ .venv/runtime.stamp .venv/examples.stamp .venv/docs.stamp

.venv/$(NEWEST).stamp: pyproject.toml | $(BIN)/pip
	python=$$(.ci/find-python $(NEWEST)) && $$python -m venv .venv/$(NEWEST)
	.venv/$(NEWEST)/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	@touch $@

# It pins an older redis-py than ours, so it has a folder of its own in each environment.
.venv/oldest-celery.stamp: | .venv/dev.stamp
.venv/$(NEWEST)/oldest-celery.stamp: | .venv/$(NEWEST).stamp
.venv/oldest-celery.stamp .venv/$(NEWEST)/oldest-celery.stamp: Makefile
	rm -rf $(@D)/oldest-celery
	$(@D)/bin/pip install --quiet --no-warn-conflicts --target $(@D)/oldest-celery 'celery[redis]==$(OLDEST_CELERY).*'
	@touch $@
