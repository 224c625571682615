FROM tmax-gym-starter
WORKDIR /app
COPY requests.json /app/
