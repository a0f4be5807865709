export PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint columns chaos interop bench

demo: .venv/installed  ## three mails through a throwaway PostgreSQL and inbox
	@scripts/need postgresql
	@$(BIN)/notifyd demo

# Without PgBouncer, systemd-analyze or OpenSSL the suite still runs, and the tests that need them fail.
test: .venv/installed-dev  ## the suite, against real PostgreSQL and real sockets
	@scripts/need postgresql
	-@scripts/need pgbouncer systemd openssl
	$(BIN)/pytest -q --numprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

columns: .venv/installed-dev  ## after a change to the models
	$(BIN)/python scripts/write_columns.py > notifyd/columns.new
	mv notifyd/columns.new notifyd/columns.py

chaos: .venv/installed-dev  ## 20,000 mails through every kind of fault
	@scripts/need postgresql
	$(BIN)/python -m tests.chaos $(ARGS)

interop: .venv/installed-dev  ## the hard cases through real Postfix and Mailpit
	@scripts/need postgresql postfix sasl2-bin libsasl2-modules
	@scripts/need-mailpit build/mailpit
	PATH="$(CURDIR)/build/mailpit/bin:$$PATH:/usr/sbin" $(BIN)/pytest -q tests/interop

bench: .venv/installed-dev build/peers/installed  ## notifyd against its targets and its peers
	@scripts/need postgresql
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@scripts/need python3-venv
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

build/peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --requirement $<
	@touch $@
