package conformance

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const startTimeout = 60 * time.Second

var tenantsUsed int

// emptyKeyspace starts a server. Under as_tenant.py it takes the next tenant of the store that is running.
func emptyKeyspace(t *testing.T) clientv3.Config {
	url, keys := os.Getenv("CONFORMANCE_TENANTS_URL"), os.Getenv("CONFORMANCE_TENANTS_KEYS")
	if url == "" {
		return clientv3.Config{Endpoints: []string{startServer(t)}, Logger: zap.NewNop()}
	}
	tenant := filepath.Join(keys, fmt.Sprintf("case-%d", tenantsUsed))
	tenantsUsed++
	pair, err := tls.LoadX509KeyPair(tenant+".crt", tenant+".key")
	must(t, err)
	authority, err := os.ReadFile(filepath.Join(keys, "ca.crt"))
	must(t, err)
	config := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(authority)
	return clientv3.Config{Endpoints: []string{url}, TLS: config, Logger: zap.NewNop()}
}

// startServer runs an empty store for the length of one test and returns its URL.
// MEGANODE names the command under test. CONFORMANCE_ETCD puts a real etcd in its place,
// which shows whether a failure is the store's or this harness's.
func startServer(t *testing.T) string {
	directory := t.TempDir()
	url := freeURL(t)
	flags := []string{
		"--data-dir", filepath.Join(directory, "data"),
		"--listen-client-urls", url,
		"--watch-progress-notify-interval", "1s",
	}
	var server *exec.Cmd
	if etcd := os.Getenv("CONFORMANCE_ETCD"); etcd != "" {
		flags = append(flags, "--advertise-client-urls", url, "--listen-peer-urls", freeURL(t))
		server = exec.Command(etcd, flags...)
	} else if meganode := os.Getenv("MEGANODE"); meganode != "" {
		server = exec.Command(meganode, append([]string{"store"}, flags...)...)
	} else {
		t.Fatal("MEGANODE must name the meganode command; `make conformance` sets it")
	}

	log, err := os.Create(filepath.Join(directory, "log"))
	must(t, err)
	server.Stdout, server.Stderr = log, log
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
		_ = log.Close()
		if t.Failed() {
			output, _ := os.ReadFile(log.Name())
			t.Logf("the server's log:\n%s", output)
		}
	})

	eventually(t, "the server to be ready", func() bool { return isReady(url) })
	return url
}

func isReady(url string) bool {
	client := http.Client{Timeout: time.Second}
	reply, err := client.Get(url + "/readyz")
	if err != nil {
		return false
	}
	defer reply.Body.Close()
	return reply.StatusCode == http.StatusOK
}

func freeURL(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return fmt.Sprintf("http://%s", listener.Addr())
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(startTimeout); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
