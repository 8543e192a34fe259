# Build it from the repository's root: docker build -f examples/payments/Dockerfile .
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p payments

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/payments /usr/local/bin/
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
# The default store is a SQLite file here.
WORKDIR /data
VOLUME /data
ENV PAYMENTS_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["payments"]
