package conformance

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/cacher"
	"k8s.io/apiserver/pkg/storage/etcd3"
	"k8s.io/apiserver/pkg/storage/feature"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/utils/clock"
)

const (
	podsPrefix = "/pods"
	// The suite itself writes values with this prefix.
	valuePrefix = "test!"
)

var pods = schema.GroupResource{Resource: "pods"}

func newPod() runtime.Object     { return &example.Pod{} }
func newPodList() runtime.Object { return &example.PodList{} }

// A rig is Kubernetes' stock etcd3 storage layer on a keyspace of its own, with the hooks that the suite asks for.
type rig struct {
	storage.Interface
	client   *kubernetes.Client
	codec    runtime.Codec
	gets     *suite.KVRecorder
	lists    *suite.KubernetesRecorder
	prefixer *suite.PrefixTransformer
	values   swappableTransformer
}

func newRig(t *testing.T) *rig {
	client, err := kubernetes.New(emptyKeyspace(t))
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })

	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	must(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))

	r := &rig{
		client:   client,
		codec:    apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion),
		gets:     suite.NewKVRecorder(client.KV),
		lists:    suite.NewKubernetesRecorder(client.Kubernetes),
		prefixer: suite.NewPrefixTransformer([]byte(valuePrefix), false),
	}
	client.KV, client.Kubernetes = r.gets, r.lists
	r.values.use(r.prefixer)

	compactor := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1 // The suite waits for leases to expire.
	versioner := storage.APIObjectVersioner{}
	layer := etcd3.New(client, compactor, r.codec, newPod, newPodList, "", podsPrefix, pods,
		&r.values, leases, etcd3.NewDefaultDecoder(r.codec, versioner), versioner)
	t.Cleanup(layer.Close)
	r.Interface = layer
	return r
}

// cached puts kube-apiserver's watch cache in front, which relies on the store's progress notifications.
func (r *rig) cached(t *testing.T) storage.Interface {
	eventually(t, "Status to open the version gate", func() bool {
		return feature.DefaultFeatureSupportChecker.Supports(storage.RequestWatchProgress)
	})
	cache, err := cacher.NewCacherFromConfig(cacher.Config{
		Storage:             r.Interface,
		Versioner:           r.Versioner(),
		GroupResource:       pods,
		EventsHistoryWindow: cacher.DefaultEventFreshDuration,
		ResourcePrefix:      podsPrefix,
		KeyFunc:             func(pod runtime.Object) (string, error) { return storage.NamespaceKeyFunc(podsPrefix, pod) },
		GetAttrsFunc:        podAttributes,
		NewFunc:             newPod,
		NewListFunc:         newPodList,
		Codec:               r.codec,
		Clock:               clock.RealClock{},
	})
	must(t, err)
	t.Cleanup(cache.Stop)
	must(t, cache.Wait(t.Context()))
	delegator := cacher.NewCacheDelegator(cache, r.Interface)
	t.Cleanup(delegator.Stop)
	return delegator
}

func podAttributes(object runtime.Object) (labels.Set, fields.Set, error) {
	pod := object.(*example.Pod)
	selectable := fields.Set{"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "spec.nodeName": pod.Spec.NodeName}
	return pod.Labels, selectable, nil
}

func (r *rig) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	duplicate := *r.prefixer
	r.values.use(modify(&duplicate))
	return func() { r.values.use(r.prefixer) }
}

func (r *rig) CorruptTransformer() func() {
	r.values.use(etcd3.WithCorruptObjErrorHandlingTransformer(unreadable{r.prefixer}))
	return func() { r.values.use(r.prefixer) }
}

// checkStored reads a pod straight from the server: it must decode, and carry no resourceVersion of its own.
func (r *rig) checkStored(ctx context.Context, t *testing.T, key string) {
	reply, err := r.client.KV.Get(ctx, key)
	must(t, err)
	if len(reply.Kvs) != 1 {
		t.Fatalf("%s has %d values", key, len(reply.Kvs))
	}
	stored, err := runtime.Decode(r.codec, bytes.TrimPrefix(reply.Kvs[0].Value, []byte(valuePrefix)))
	must(t, err)
	if pod := stored.(*example.Pod); pod.ResourceVersion != "" || pod.SelfLink != "" {
		t.Errorf("%s was stored with resourceVersion %q and selfLink %q", key, pod.ResourceVersion, pod.SelfLink)
	}
}

// checkCalls holds a list to one decode per object, and to pages that double in size.
// A wrong `count` or `more` shows as a Range too many or too few.
func (r *rig) checkCalls(t *testing.T, pageSize, objects uint64) {
	wanted := uint64(1)
	for page, seen := pageSize, uint64(1); pageSize > 0 && seen < objects; wanted++ {
		page *= 2
		seen += page
	}
	if decoded, ranges := r.prefixer.GetReadsAndReset(), r.gets.GetReadsAndReset(); decoded != objects || ranges != wanted {
		t.Errorf("decoded %d objects from %d Ranges; wanted %d from %d", decoded, ranges, objects, wanted)
	}
}

func (r *rig) advance(ctx context.Context, t *testing.T) {
	_, err := r.client.KV.Put(ctx, "unrelated", "")
	must(t, err)
}

// compact runs one round of kube-apiserver's compactor, and waits until its watch has seen the result.
func (r *rig) compact(ctx context.Context, t *testing.T, resourceVersion string) {
	revision, err := strconv.ParseInt(resourceVersion, 10, 64)
	must(t, err)
	// A round with a stale version of compact_rev_key only learns the right one.
	for version, compacted := int64(0), int64(-1); compacted != revision; {
		version, _, compacted, err = etcd3.Compact(ctx, r.client.Client, version, revision)
		must(t, err)
	}
	if utilfeature.DefaultFeatureGate.Enabled(features.ListFromCacheSnapshot) {
		eventually(t, "the compaction to be watched", func() bool { return r.CompactRevision() == revision })
	}
}

// compactBehind also waits for a watch cache, which looks for compactions every 15 seconds.
func (r *rig) compactBehind(cache storage.Interface) suite.Compaction {
	return func(ctx context.Context, t *testing.T, resourceVersion string) {
		r.compact(ctx, t, resourceVersion)
		tooOld := storage.ListOptions{
			ResourceVersion:      strconv.FormatInt(r.CompactRevision()-1, 10),
			ResourceVersionMatch: metav1.ResourceVersionMatchExact,
			Predicate:            storage.Everything,
			Recursive:            true,
		}
		eventually(t, "the cache to drop compacted snapshots", func() bool {
			return cache.GetList(ctx, podsPrefix, tooOld, newPodList()) != nil
		})
	}
}

func (r *rig) podKeys(ctx context.Context) (keys []string, err error) {
	reply, err := r.client.KV.Get(ctx, podsPrefix+"/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	for _, record := range reply.Kvs {
		keys = append(keys, string(record.Key))
	}
	return keys, nil
}

// The storage layer keeps its transformer private, so it is given one that forwards.
type swappableTransformer struct {
	current atomic.Pointer[value.Transformer]
}

func (s *swappableTransformer) use(transformer value.Transformer) { s.current.Store(&transformer) }

func (s *swappableTransformer) TransformFromStorage(ctx context.Context, data []byte, key value.Context) ([]byte, bool, error) {
	return (*s.current.Load()).TransformFromStorage(ctx, data, key)
}

func (s *swappableTransformer) TransformToStorage(ctx context.Context, data []byte, key value.Context) ([]byte, error) {
	return (*s.current.Load()).TransformToStorage(ctx, data, key)
}

type unreadable struct{ value.Transformer }

func (unreadable) TransformFromStorage(context.Context, []byte, value.Context) ([]byte, bool, error) {
	return nil, false, errors.New("unreadable on purpose")
}
