# Each target first installs what it needs: Python packages into .venv, and programs with apt-get or dnf.
PYTHON ?= python3
# A file that fixes the versions of the Python packages. CI names one.
CONSTRAINTS ?=
BIN := .venv/bin
# In a container, the user may have no home. pip and farm then keep their files in .venv.
ifeq ($(shell test -w "$$HOME" && echo yes),)
export HOME := $(CURDIR)/.venv
endif
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Each program is written program:Debian's package:Fedora's package.
REDIS := redis-server:redis-server:redis
BUBBLEWRAP := bwrap:bubblewrap:bubblewrap
RUN_PROGRAMS := $(if $(shell command -v valkey-server),,$(REDIS))
BENCH_PROGRAMS := $(REDIS) $(BUBBLEWRAP) ccache:ccache:ccache cmake:cmake:cmake g++:g++:gcc-c++
TEST_PROGRAMS := $(REDIS) $(BUBBLEWRAP) chromium:chromium:chromium cmake:cmake:cmake g++:g++:gcc-c++ gawk:gawk:gawk \
	git:git:git ip:iproute2:iproute nft:nftables:nftables openssl:openssl:openssl systemd-analyze:systemd:systemd

part = $(word $(1),$(subst :, ,$(2)))
absent = $(foreach entry,$(1),$(if $(shell PATH="$$PATH:/usr/sbin" command -v $(call part,1,$(entry))),,$(entry)))
packages = $(foreach entry,$(2),$(call part,$(1),$(entry)))
install_with = $(if $(shell command -v apt-get),\
	$(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(call packages,2,$(1)),\
	$(SUDO) dnf install -y $(call packages,3,$(1)))
install = $(if $(strip $(1)),$(call install_with,$(1)))

.PHONY: demo check constraints test test-all lint conformance bench run-programs test-programs

demo: .venv/installed run-programs
	$(BIN)/farm demo

check: lint
	$(BIN)/pytest -q -n 2 tests/unit -m "not conformance and not slow"

test: lint test-programs
	$(BIN)/pytest -n 3 --dist worksteal -m "not conformance and not slow"

test-all: lint test-programs
	$(BIN)/pytest -n 3 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

conformance: .venv/installed-dev run-programs
	$(BIN)/pytest tests/conformance -m "conformance or not conformance"

bench: .venv/installed-dev
	$(call install,$(call absent,$(BENCH_PROGRAMS)))
	$(BIN)/python -m tests.bench --write docs/performance.md

constraints:
	set -e; venv=$$(mktemp -d); trap 'rm -rf "$$venv"' EXIT; \
	$(PYTHON) -c 'import sys; assert sys.version_info < (3, 11), "Set PYTHON to Python 3.10, the oldest that farm supports."'; \
	$(PYTHON) -m venv "$$venv"; \
	"$$venv/bin/pip" install --quiet --no-compile --editable '.[dev]'; \
	"$$venv/bin/pip" freeze --exclude-editable > .ci/constraints.txt

# Steps also run without bubblewrap, so a user who cannot install it goes on.
run-programs:
	$(call install,$(call absent,$(RUN_PROGRAMS)))
	-$(call install,$(call absent,$(BUBBLEWRAP)))

test-programs:
	$(call install,$(call absent,$(TEST_PROGRAMS)))

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' || { $(call install_with,venv:python3-venv:python3-pip); }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install --quiet $(addprefix --constraint=,$(CONSTRAINTS)) --editable '.[dev]'
	touch $@ .venv/installed
