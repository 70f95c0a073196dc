# The first of these that is new enough.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := MEGANODE_PREBUILT=1 $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
# Tests in one file share their servers.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-slow test-privileged test-install test-kubernetes test-gangs test-kwok test-torch \
	conformance conformance-tenants conformance-build faults etcd kubernetes kwok tables fuzz lint build dev dist \
	clean

run: build
	$(BIN)/meganode up --nodes 2000 --pods 4000 --exit

test: dev
	$(PYTEST) -m "not slow and not faults and not privileged"

# Many of these wait out a grace period, so more of them run at once than there are cores.
test-slow: dev
	$(PYTEST) --numprocesses 3 -m "slow and not privileged"

# Real kubelets and the pod network, in namespaces. The tests share one cluster.
test-privileged: dev
	@test "$$(id -u)" = 0 || { echo "make test-privileged needs root"; exit 1; }
	$(BIN)/pytest -m privileged

# Replicated stores through crashes, pauses and partitions, judged by Porcupine; and gateways through faults.
faults: dev
	$(BIN)/pytest -m faults -rP

GO = "$$($(BIN)/python tests/conformance/toolchain.py)"

# Kubernetes' own storage suite, against our store.
conformance: build
	MEGANODE="$(abspath $(BIN))/meganode" $(GO) test -C tests/conformance -count=1 -vet=off ./...

# The same cases, each as a tenant of one store, beside a tenant that floods it.
conformance-tenants: dev
	$(BIN)/python -m tests.conformance.as_tenant $(GO) test -C tests/conformance -count=1 -vet=off .

# Fills Go's cache for the suite, and runs none of it.
conformance-build: | .venv/installed
	$(GO) test -C tests/conformance -c -vet=off -o /dev/null .

# etcd 3.6: the peer in benchmarks, and the reference in tests.
etcd: build/etcd build/etcdctl build/etcdutl

build/etcd: tests/conformance/go.mod | .venv/installed
	$(GO) build -C tests/conformance -o "$(abspath $@)" go.etcd.io/etcd/server/v3

build/etcdctl build/etcdutl: tests/conformance/go.mod | .venv/installed
	$(GO) build -C tests/conformance -o "$(abspath $@)" go.etcd.io/etcd/$(@F)/v3

# The newest Kubernetes and its end-to-end tests. Unless they are told their version, the programs report 0.0.
KUBE_VERSION = $(shell awk '$$1 == "k8s.io/kubernetes" { print $$2 }' tests/kubernetes/go.mod)
KUBE_STAMP = -X k8s.io/component-base/version
KUBE_LDFLAGS = -s -w $(KUBE_STAMP).gitVersion=$(KUBE_VERSION) $(KUBE_STAMP).gitMajor=1 \
	$(KUBE_STAMP).gitMinor=$(word 2,$(subst ., ,$(KUBE_VERSION)))

kubernetes: build/kubernetes/e2e.test

build/kubernetes/e2e.test: tests/kubernetes/go.mod tests/kubernetes/e2e_test.go \
		tests/kubernetes/allocator/main.go | .venv/installed
	$(GO) build -C tests/kubernetes -ldflags "$(KUBE_LDFLAGS)" -o "$(abspath $(@D))/" tool ./allocator
	$(GO) test -C tests/kubernetes -c -vet=off -ldflags "$(KUBE_LDFLAGS)" -o "$(abspath $@)" .

# Runs a command in a network namespace with only loopback, where no simulated address can be reached.
ISOLATED = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -
# The test files that take their Kubernetes from the variable, themselves or through the gateway's rig.
DIFFERENTIAL = $(shell grep -rlwE 'MEGANODE_TEST_KUBE_BINARIES|OWN_BINARIES|front_door|door' tests --include 'test_*.py' \
	--exclude-dir e2e --exclude-dir privileged)

# Its end-to-end tests through the gateway, and our comparisons with it. FOCUS=PATTERN runs only those specs.
test-kubernetes: dev kubernetes
	$(ISOLATED) $(BIN)/python -m tests.kubernetes.run build/kubernetes --focus "$$FOCUS"
	test -n "$$FOCUS" || MEGANODE_TEST_KUBE_BINARIES="$(abspath build/kubernetes)" $(ISOLATED) $(PYTEST) $(DIFFERENTIAL)

# Each has a module of its own, since the two need different versions of controller-runtime.
build/gangs/%: tests/gangs/%/go.mod | .venv/installed
	$(GO) build -C $(<D) -o "$(abspath $@)" tool

# Real Kueue and JobSet on `meganode up`, and Kubernetes' own PodGroups beside its kube-scheduler.
test-gangs: dev kubernetes build/gangs/kueue build/gangs/jobset
	MEGANODE_TEST_GANG_BINARIES="$(abspath build/gangs)" \
		MEGANODE_TEST_KUBE_BINARIES="$(abspath build/kubernetes)" $(BIN)/pytest tests/gangs

# KWOK and its default Stages: the peer in `meganode bench fleet`.
kwok: build/kwok build/kwok.yaml

build/kwok: tests/kwok/go.mod | .venv/installed
	$(GO) build -C tests/kwok -o "$(abspath $@)" tool

build/kwok.yaml: tests/kwok/go.mod tests/kwok/stages/main.go | .venv/installed
	$(GO) run -C tests/kwok ./stages >$@.new && mv $@.new $@

test-kwok: dev kwok
	MEGANODE_TEST_KWOK="$(abspath build/kwok)" $(BIN)/pytest tests/bench/test_fleet.py

# PyTorch for the CPU. The example's pods mount it, since real nodes can pull no image.
build/torch/installed:
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" --override-channels --channel conda-forge \
		'pytorch-cpu=2.9.1=cpu_generic*' python=3.12 numpy
	@touch $@

# One torchrun job on the real kubelets of two cells.
test-torch: dev build/torch/installed
	@test "$$(id -u)" = 0 || { echo "make test-torch needs root"; exit 1; }
	MEGANODE_TEST_TORCH="$(abspath build/torch)" $(BIN)/pytest tests/cells/torch

# Rewrites the tables of Kubernetes' fields, from these versions of k8s.io/api.
tables: | .venv/installed
	tests/schema/generate.sh $(GO) v0.34.12 v0.35.12 v0.36.8 v0.37.4

# The fuzzers and the comparison with etcd, on a build with AddressSanitizer.
fuzz: dev
	MEGANODE_FUZZ_SCALE=$${MEGANODE_FUZZ_SCALE:-5} $(BIN)/python -m tests.fuzz.sanitized --timeout 1200 tests/fuzz \
		tests/store/blackbox/test_against_etcd.py tests/store/blackbox/test_concurrency.py

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A source archive, and a wheel built from it that needs no library of this machine's.
dist: .venv/dev-installed
	MEGANODE_STATIC_NGHTTP2=1 $(BIN)/python -m build

# The wheel, and the last commit by its git URL, each installed and run.
test-install: dist
	.ci/test-install

# Compiles whatever changed since the last build.
build: .venv/installed
	@test -d build/cython || echo "Compiling; the first time takes a minute or two."
	@$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -m compileall -q src

# The build, and the tools that tests and checks need.
dev: build .venv/dev-installed

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv"
	@$(INSTALL) setuptools Cython grpcio-tools py-rattler
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

.venv/dev-installed: .venv/installed
	@$(INSTALL) --no-build-isolation --editable '.[dev]'
	@touch $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "meganode needs Python 3.11 or later: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

clean:
	rm -rf .venv build dist src/*.egg-info
	find src \( -name '*.so' -o -name '*_pb2.py' -o -name '*_pb2.pyi' \) -delete
