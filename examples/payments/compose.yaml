name: payments

services:
  payments:
    build:
      context: ../..
      dockerfile: examples/payments/Dockerfile
    environment:
      PAYMENTS_STORE: redis://redis:6379
    ports:
      - "127.0.0.1:8080:8080"
    depends_on:
      redis:
        condition: service_healthy
    # Longer than the service's 25 s to drain.
    stop_grace_period: 30s

  redis:
    image: redis:8-alpine
    # A store may forget nothing: each write is on disk before its reply, and none is evicted.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 2s
      retries: 30

volumes:
  redis:
