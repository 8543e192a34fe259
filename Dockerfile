# The proxy:
#   docker build -t onceward .
#   docker run -p 8080:8080 --stop-timeout 30 -v onceward:/data \
#     -e ONCEWARD_UPSTREAM=http://api:3000 -e ONCEWARD_STORE=sqlite:///data/onceward.db onceward
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p onceward-cli

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/onceward /usr/local/bin/
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
WORKDIR /data
# ONCEWARD_STORE has no default: replicas that each kept a file of their own would protect nothing.
ENV ONCEWARD_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["onceward"]
CMD ["proxy"]
