package jobyard

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"math"
	"sync"
	"sync/atomic"
	"time"
)

const (
	timeToStop = 5 * time.Second
	lost       = "lost"
)

// Worker runs jobs from some queues.
type Worker struct {
	Client *Client
	Queues []string // Names or globs.
	Tasks  map[string]Handler
	// Concurrency is how many jobs run at once: 10 if it is 0, and at most 1000.
	Concurrency int
	// Grace is how long running jobs get once Run's context ends: 25 s if it is 0.
	Grace time.Duration
	// Name has up to 40 characters from A-Z a-z 0-9 . _ -
	Name string
	// OnError is told once of each outage. If it is nil, that is logged.
	OnError func(error)
}

// Run works until the context ends, rides out outages, and returns an error only if the service
// refuses the worker. It then waits for the grace, stops what still runs and hands that back.
func (w Worker) Run(ctx context.Context) error {
	if w.Concurrency < 0 || w.Concurrency > 1000 {
		return errors.New("Concurrency must be from 1 to 1000")
	}
	if w.Concurrency == 0 {
		w.Concurrency = 10
	}
	if w.Grace == 0 {
		w.Grace = 25 * time.Second
	}
	if w.Name == "" {
		w.Name = "go"
	}
	if w.OnError == nil {
		w.OnError = func(err error) { log.Printf("jobyard: %v", err) }
	}
	alive, end := context.WithCancel(context.Background())
	defer end()
	s := &shift{Worker: w, alive: alive, running: map[string]*running{}, freed: make(chan struct{}, 1)}
	s.pace.Store(&pace{HeartbeatEvery: 0.5, LeaseSeconds: 15})
	go s.beat()
	err := s.claim(ctx)
	if !s.drain(w.Grace) {
		for lease := range s.snapshot() {
			s.stop(lease, "shutdown")
		}
		s.drain(timeToStop) // What is left is rescued when its lease lapses.
	}
	return err
}

type pace struct {
	HeartbeatEvery float64 `json:"heartbeat_every"`
	LeaseSeconds   float64 `json:"lease_seconds"`
}

type assignment struct {
	Job
	Lease string `json:"lease"`
}

type running struct {
	job    *Job
	cancel context.CancelFunc
	reason string // Why it was told to stop.
}

// shift is one call of Run.
type shift struct {
	Worker
	alive    context.Context
	pace     atomic.Pointer[pace]
	troubled atomic.Bool
	held     atomic.Int64 // Jobs claimed and not yet reported.
	freed    chan struct{}
	mutex    sync.Mutex
	running  map[string]*running // By lease.
}

func seconds(amount float64) time.Duration { return time.Duration(amount * float64(time.Second)) }

func (s *shift) post(ctx context.Context, verb string, body []byte, limit time.Duration, into any) error {
	err := s.Client.send(ctx, call{method: "POST", path: "/work/" + verb, body: body, limit: limit}, into)
	if err == nil {
		s.troubled.Store(false)
	}
	return err
}

func (s *shift) complain(ctx context.Context, err error) {
	if ctx.Err() == nil && !s.troubled.Swap(true) {
		s.OnError(err)
	}
}

func (s *shift) pause(ctx context.Context) bool {
	return sleep(ctx, seconds(s.pace.Load().HeartbeatEvery))
}

func (s *shift) claim(ctx context.Context) error {
	for ctx.Err() == nil {
		free := s.Concurrency - int(s.held.Load())
		if free == 0 {
			select {
			case <-s.freed:
			case <-ctx.Done():
			}
			continue
		}
		body, _ := json.Marshal(map[string]any{
			"queues": s.Queues, "max_jobs": free, "wait": longPoll.Seconds(), "worker": s.Name,
		})
		var claimed struct {
			pace
			Jobs []*assignment
		}
		if err := s.post(ctx, "claim", body, longPoll+answerTime, &claimed); isTemporary(err) {
			s.complain(ctx, err)
			s.pause(ctx)
			continue
		} else if err != nil {
			return err
		}
		s.pace.Store(&claimed.pace)
		for _, one := range claimed.Jobs {
			s.start(one.Lease, &one.Job)
		}
	}
	return nil
}

func (s *shift) start(lease string, job *Job) {
	ctx, cancel := context.WithCancel(s.alive)
	run := &running{job: job, cancel: cancel}
	s.held.Add(1)
	s.mutex.Lock()
	s.running[lease] = run
	s.mutex.Unlock()
	go func() {
		// Deferred, so that the job is reported even if the handler calls runtime.Goexit.
		outcome := failed("Error", "the handler ended its goroutine", true)
		defer func() { s.finish(lease, run, outcome) }()
		outcome = attempt(ctx, s.Tasks[job.Task], job)
	}()
}

func (s *shift) finish(lease string, run *running, outcome report) {
	s.mutex.Lock()
	delete(s.running, lease)
	s.mutex.Unlock()
	run.cancel()
	if run.reason != "" {
		outcome = released(run.reason)
	}
	if run.reason != lost {
		s.report(lease, outcome)
	}
	s.held.Add(-1)
	select {
	case s.freed <- struct{}{}:
	default:
	}
}

func (s *shift) report(lease string, outcome report) {
	for {
		body, err := outcome.encode(lease)
		isInvalid := err != nil
		if err == nil {
			if err = s.post(s.alive, outcome.verb, body, answerTime, nil); err == nil {
				return
			}
			var refusal *ServiceError
			isInvalid = errors.As(err, &refusal) && (refusal.Status == 400 || refusal.Status == 413)
		}
		if isInvalid && outcome.verb != "fail" {
			outcome = failed("InvalidResult", err.Error(), false)
			continue
		}
		s.complain(s.alive, err)
		if !isTemporary(err) || !s.pause(s.alive) {
			return
		}
	}
}

// snapshot gives the running jobs that this worker still holds, by lease.
func (s *shift) snapshot() map[string]*Job {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	jobs := map[string]*Job{}
	for lease, run := range s.running {
		if run.reason != lost {
			jobs[lease] = run.job
		}
	}
	return jobs
}

func (s *shift) stop(lease, reason string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if run := s.running[lease]; run != nil && (run.reason == "" || reason == lost) {
		run.reason = reason
		run.cancel()
	}
}

func (s *shift) beat() {
	type heartbeat struct {
		Lease    string    `json:"lease"`
		Progress *Progress `json:"progress,omitempty"`
	}
	for s.pause(s.alive) {
		var beats []heartbeat
		for lease, job := range s.snapshot() {
			beats = append(beats, heartbeat{lease, job.progress.Load()})
		}
		if len(beats) == 0 {
			continue
		}
		body, _ := json.Marshal(map[string]any{"jobs": beats})
		limit := seconds(math.Max(2, s.pace.Load().LeaseSeconds/3))
		var answer struct{ Statuses []string }
		if err := s.post(s.alive, "heartbeat", body, limit, &answer); err != nil {
			s.complain(s.alive, err)
		}
		for i, status := range answer.Statuses {
			if status != "held" && i < len(beats) {
				s.stop(beats[i].Lease, status)
			}
		}
	}
}

// drain says whether every job was reported within the limit.
func (s *shift) drain(limit time.Duration) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for s.held.Load() > 0 {
		select {
		case <-s.freed:
		case <-timer.C:
			return false
		}
	}
	return true
}
