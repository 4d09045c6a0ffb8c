# docker build -t spanferry .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin spanferry

FROM debian:bookworm-slim
# TLS to Google and to the source is checked against the system's roots.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 spanferry
COPY --from=build /src/target/release/spanferry /usr/local/bin/
USER 10001
WORKDIR /home/spanferry
ENTRYPOINT ["spanferry"]
