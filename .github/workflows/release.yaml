name: Release
on:
  push: {tags: ["v*"]}
permissions: {contents: read}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env: {ARCH: "${{ matrix.arch }}"}
    steps:
      - uses: actions/checkout@v4
      - name: Check the tag and the registry
        env: {REGISTRY: "${{ vars.REGISTRY }}"}
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY to a registry that takes the token of this workflow}"
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml || { echo "Cargo.toml has another version"; exit 1; }
      - uses: docker/login-action@v3
        with: {registry: "${{ vars.REGISTRY }}", username: "${{ github.actor }}", password: "${{ secrets.GITHUB_TOKEN }}"}
      - name: Build the image, and take its static binaries
        env: {REGISTRY: "${{ vars.REGISTRY }}"}
        run: |
          image=$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          docker build -t "$image" .
          docker push "$image"
          docker cp "$(docker create "$image"):/usr/local/bin" bin
          tar -czf "turnout-$GITHUB_REF_NAME-linux-$ARCH.tar.gz" LICENSE -C bin turnout turnout-operator
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: "*.tar.gz"}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - uses: docker/login-action@v3
        with: {registry: "${{ vars.REGISTRY }}", username: "${{ github.actor }}", password: "${{ secrets.GITHUB_TOKEN }}"}
      - name: Join the images, package the chart, and release
        env: {REGISTRY: "${{ vars.REGISTRY }}", GH_TOKEN: "${{ github.token }}"}
        run: |
          version=${GITHUB_REF_NAME#v}
          export IMAGE=$REGISTRY/${GITHUB_REPOSITORY,,}
          docker buildx imagetools create -t "$IMAGE:$version" "$IMAGE:$version-amd64" "$IMAGE:$version-arm64"
          yq -i '.image.repository = strenv(IMAGE)' charts/turnout/values.yaml
          helm package charts/turnout --version "$version" --app-version "$version"
          gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md ./*.tar.gz ./*.tgz
