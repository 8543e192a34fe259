-- `done` says that there is a result, and `transactional` that an application's transaction wrote the row.
CREATE TABLE IF NOT EXISTS {table} (
    id BINARY(32) NOT NULL PRIMARY KEY,
    owner BINARY(16) NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    done BOOLEAN NOT NULL,
    transactional BOOLEAN NOT NULL,
    head LONGBLOB NOT NULL,
    result LONGBLOB,
    INDEX expiry (done, expires_at)
) ENGINE = InnoDB;
