package jobyard

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

const (
	answerTime = 15 * time.Second
	longPoll   = 20 * time.Second
)

// A redirect would turn a POST into a GET.
var defaultHTTP = &http.Client{
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// ServiceError is a refusal by the service or, with Status 0, the lack of an answer.
type ServiceError struct {
	Status  int
	Message string
}

func (e *ServiceError) Error() string { return e.Message }

// Temporary says whether the same call may work later.
func (e *ServiceError) Temporary() bool {
	return e.Status == 0 || e.Status == 408 || e.Status == 429 || e.Status >= 500
}

func isTemporary(err error) bool {
	var service *ServiceError
	return errors.As(err, &service) && service.Temporary()
}

type call struct {
	method, path   string
	body           []byte
	idempotencyKey string
	limit          time.Duration
}

// send makes one request, and decodes its answer into `into` unless that is nil.
func (c *Client) send(ctx context.Context, one call, into any) error {
	ctx, cancel := context.WithTimeout(ctx, one.limit)
	defer cancel()
	address := strings.TrimRight(c.URL, "/") + "/api" + one.path
	request, err := http.NewRequestWithContext(ctx, one.method, address, bytes.NewReader(one.body))
	if err != nil || (request.URL.Scheme != "http" && request.URL.Scheme != "https") {
		return errors.New("the URL must be like http://host:port") // err could show a password.
	}
	request.Header.Set("Content-Type", "application/json")
	if token := strings.TrimSpace(c.Token); strings.ContainsAny(token, "\r\n") {
		return errors.New("the token must be one line")
	} else if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	if one.idempotencyKey != "" {
		request.Header.Set("Idempotency-Key", one.idempotencyKey)
	}
	client := c.HTTP
	if client == nil {
		client = defaultHTTP
	}
	response, err := client.Do(request)
	if err != nil {
		return &ServiceError{Message: err.Error()}
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err != nil {
		return &ServiceError{Message: err.Error()}
	}
	if response.StatusCode/100 != 2 {
		refusal := struct{ Message string }{"the service answered " + response.Status}
		_ = json.Unmarshal(answer, &refusal) // A proxy's answer is not JSON.
		return &ServiceError{response.StatusCode, refusal.Message}
	}
	if into == nil {
		return nil
	}
	if err := json.Unmarshal(answer, into); err != nil {
		return fmt.Errorf("the answer is not Jobyard's: %w", err)
	}
	return nil
}

// sleep returns false if the context ends first.
func sleep(ctx context.Context, duration time.Duration) bool {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return true
	}
}
