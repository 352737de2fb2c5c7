# One image with both programs. The builder needs Rust, a C compiler, a static libc and CA roots.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
# release or dev
ARG PROFILE=release
WORKDIR /src
COPY . .
# Static, because `turnout` is also copied into plugins' images. Naming the target keeps that flag away
# from build scripts and macros. The other flags save each sidecar megabytes of resident memory.
RUN target=$(rustc --print host-tuple) \
 && RUSTFLAGS="-C target-feature=+crt-static -C symbol-mangling-version=v0 \
      -C link-arg=-Wl,-z,pack-relative-relocs,-T,/src/dataplane/layout.ld" \
    cargo build --locked --workspace --bin turnout --bin turnout-operator --profile "$PROFILE" --target "$target" \
 && built=target/$target/$(if [ "$PROFILE" = dev ]; then echo debug; else echo "$PROFILE"; fi) \
 && install -D -s -t /out/usr/local/bin "$built/turnout" "$built/turnout-operator" \
 && install -D -m 644 -t /out/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt \
 && install -D -m 644 -t /out/usr/share/doc/turnout LICENSE \
 && mkdir /empty

FROM scratch
COPY --from=build /out /
# A named volume that is mounted here takes this owner.
COPY --from=build --chown=65532:65532 /empty /data
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["turnout"]
